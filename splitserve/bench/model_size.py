"""How many bytes a model's weights take, and how many of them a step multiplies by."""

from dataclasses import dataclass
from typing import Literal

import torch

from splitserve.bench.kernels import bytes_per_weight
from splitserve.common.checkpoint.files import Checkpoint, total_bytes
from splitserve.common.config.settings import EngineSettings
from splitserve.common.models.linear import FOR_EMBEDDINGS
from splitserve.common.models.matrices import FOR_SENSITIVE
from splitserve.common.scheduler.sizing import cache_layouts, weight_dtype
from splitserve.common.spec.model import AttentionSpec, MlpSpec, ModelSpec
from splitserve.common.spec.registry import read_spec
from splitserve.kernels.backends import load_ops
from splitserve.kernels.quantisers import QUANTISERS

Arithmetic = Literal["floats", "int8", "int4"]

_FEWEST_FLOAT_BYTES = 1.9  # for a value. A file with fewer is quantised


@dataclass(frozen=True, slots=True)
class Step:
    """What a decode step of a dense model multiplies by."""

    layer_values: int
    head_values: int
    bytes: float  # of both, as they are held
    arithmetic: Arithmetic


@dataclass(frozen=True, slots=True)
class ModelSize:
    spec: ModelSpec
    weight_bytes: float  # of the files, or of what `--quantize` makes of them
    token_bytes: int  # in the KV cache
    step: Step | None  # if every layer is plain attention and an MLP

    @classmethod
    def of(cls, settings: EngineSettings) -> "ModelSize":
        """It loads no weights."""
        checkpoint = Checkpoint.locate(settings.model, settings.revision)
        spec = read_spec(checkpoint.read_json("config.json"))
        [layout] = cache_layouts(settings, spec)
        block = sum(group.block_bytes for group in layout if group.retention.paged)
        token, size = block // settings.block_size, total_bytes(checkpoint.weight_files())

        dtype = getattr(torch, weight_dtype(settings, spec))
        head, tables = spec.vocab_size * spec.hidden_size, 1 if spec.tied_embeddings else 2
        dense, sensitive = _layer_values(spec)
        layers = dense or size // dtype.itemsize - tables * head
        if (stored := size / (layers + tables * head)) < _FEWEST_FLOAT_BYTES:
            mode, in_layers, in_head = spec.weight_format.name, stored, stored
        elif (mode := settings.quantize) == "none":
            held = bytes_per_weight(load_ops("auto", 1)) if dtype == torch.bfloat16 else stored
            in_layers = in_head = held
        else:
            in_layers = _quantised_bytes(mode, spec.hidden_size)
            finer = _quantised_bytes(FOR_SENSITIVE.get(mode, mode), spec.hidden_size)
            in_layers += (finer - in_layers) * sensitive / layers
            in_head = _quantised_bytes(FOR_EMBEDDINGS.get(mode, mode), spec.hidden_size)
            size = round(layers * in_layers + tables * head * in_head)
        arithmetic: Arithmetic = "int8" if in_layers >= 1 else "int4"
        if mode == "none" or "fp8" in mode:
            arithmetic = "floats"
        step = Step(layers, head, layers * in_layers + head * in_head, arithmetic)
        return cls(spec, size, token, step if dense else None)


def _layer_values(spec: ModelSpec) -> tuple[int, int]:
    """Of all matrices, and of those that `--quantize` spares. Zeros if the model is not plain."""
    total = sensitive = 0
    for layer in spec.layers:
        mixer, mlp = layer.mixer, layer.mlp
        if not (isinstance(mixer, AttentionSpec) and isinstance(mlp, MlpSpec)):
            return 0, 0
        if spec.layer_inputs or mixer.projections != "qkv":
            return 0, 0
        total += 2 * (mixer.query_heads + mixer.kv_heads) * mixer.head_dim
        total += (2 + mlp.gated) * mlp.width
        sensitive += mixer.kv_heads * mixer.head_dim + mlp.width
    return total * spec.hidden_size, sensitive * spec.hidden_size


def _quantised_bytes(mode: str, inputs: int) -> float:
    """For each value, with its share of the scales."""
    return QUANTISERS[mode](torch.randn(1, inputs)).nbytes / inputs
