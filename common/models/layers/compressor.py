"""Pools each run of tokens into one entry of a compressed cache."""

from dataclasses import replace

from torch import Tensor

from splitserve.common.models.linear import Linear
from splitserve.common.models.loader import Loader
from splitserve.common.models.stream import Cache
from splitserve.common.spec.model import CompressorSpec, ModelSpec
from splitserve.kernels.ops import Rotation


class Compressor:
    """It pools from the cached inputs alone, so an entry is the same however its tokens came."""

    def __init__(
        self, load: Loader, spec: CompressorSpec, model: ModelSpec, rotation: Rotation
    ) -> None:
        load = load.under("compressor")
        self._ops, self._spec, self._eps = load.ops, spec, model.norm_eps
        run, width = spec.tokens_per_entry, spec.input_width
        # An entry's error reaches every later token, so `--quantize` leaves this matrix alone.
        unrounded, outputs = replace(load, quantize="none"), {"wkv": width, "wgate": width}
        self._inputs = Linear(unrounded, outputs, model.hidden_size, wide=True)
        self._bias = load.place(load.weights.read(f"{load.prefix}ape", run, width))
        self._norm = load.norm("norm", spec.width)
        self._rotation = replace(rotation, lag=run - 1)  # an entry turns as its first token does

    def append(self, x: Tensor, caches: dict[str, Cache]) -> None:
        ops, width = self._ops, self._spec.width
        inputs, entries = caches[self._spec.inputs_state], caches[self._spec.state]
        ops.append_entries(self._inputs(x), *inputs)
        pooled, positions = ops.compress(*inputs, self._bias, width), entries.batch.positions
        turned = ops.rotate_heads(pooled, width, positions, self._rotation, self._norm, self._eps)
        ops.append_entries(turned, *entries)
