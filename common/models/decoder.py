"""The forward pass of any `ModelSpec`, on any kernel back end."""

import torch
from torch import Tensor

from splitserve.common.errors import StartupError
from splitserve.common.models.layers import Attention, GatedMlp
from splitserve.common.models.loader import Loader
from splitserve.common.models.rope import rotation_table
from splitserve.common.models.spec import LayerSpec, ModelSpec
from splitserve.kernels.ops import MAX_HEAD_DIM, Batch, PackedWeight


class Layer:
    def __init__(self, load: Loader, spec: LayerSpec, model: ModelSpec, rotations: Tensor) -> None:
        self.mixer_norm = load.norm("input_layernorm", model.hidden_size)
        self.mixer = Attention(load.under("self_attn"), spec.mixer, model, rotations)
        self.mlp_norm = load.norm("post_attention_layernorm", model.hidden_size)
        self.mlp = GatedMlp(load.under("mlp"), spec.mlp, model)


class Decoder:
    def __init__(self, load: Loader, spec: ModelSpec, positions: int) -> None:
        head_dim = spec.layers[0].mixer.head_dim
        if head_dim > MAX_HEAD_DIM:
            raise StartupError(
                f"head_dim {head_dim} is not supported. Use a model with {MAX_HEAD_DIM} or less."
            )
        rotations = torch.from_numpy(rotation_table(spec.rope, head_dim, positions))
        self._ops = load.ops
        self._eps = spec.norm_eps
        self._embedding, self._head = _embedding_and_head(load, spec)
        self._layers = [
            Layer(load.under(f"model.layers.{index}"), layer, spec, rotations)
            for index, layer in enumerate(spec.layers)
        ]
        self._final_norm = load.norm("model.norm", spec.hidden_size)
        load.weights.check_all_read("model.layers.")

    def __call__(
        self, tokens: Tensor, pages: list[Tensor], batch: Batch, logit_rows: Tensor
    ) -> Tensor:
        """Appends every row to each layer's pages, and returns [len(logit_rows), vocab]."""
        ops = self._ops
        residual = ops.embed(tokens, self._embedding)  # [rows, hidden]
        x = None
        for layer, layer_pages in zip(self._layers, pages, strict=True):
            x = ops.add_norm(x, residual, layer.mixer_norm, self._eps)
            x = layer.mixer(x, layer_pages, batch)
            if layer is self._layers[-1]:
                # Nothing from here on is cached, so only the rows that need logits go on.
                x, residual = ops.take_rows(x, logit_rows), ops.take_rows(residual, logit_rows)
            x = layer.mlp(ops.add_norm(x, residual, layer.mlp_norm, self._eps))
        return ops.linear(ops.add_norm(x, residual, self._final_norm, self._eps), self._head)


def _embedding_and_head(load: Loader, spec: ModelSpec) -> tuple[PackedWeight, PackedWeight]:
    names = ["model.embed_tokens", "lm_head"]
    if spec.tied_embeddings:
        # A tied pair is saved under either name or both. Two that differ were trained apart.
        names = [name for name in names if f"{name}.weight" in load.weights] or names
        saved = [load.weights.read(f"{n}.weight", spec.vocab_size, spec.hidden_size) for n in names]
        if len(saved) == 2 and torch.equal(*saved):
            names.pop()
    tables = [load.matrix({name: spec.vocab_size}, spec.hidden_size) for name in names]
    return tables[0], tables[-1]
