"""Per-layer inputs: a small embedding of each token for every layer, as in Gemma 4."""

import torch
from torch import Tensor

from splitserve.common.base.spans import Cut, Span
from splitserve.common.models.layers.mlp import activation
from splitserve.common.models.linear import Embedding, Linear
from splitserve.common.models.loader import Loader
from splitserve.common.models.stream import Branch, Stream
from splitserve.common.spec.model import LayerSpec, ModelSpec, MoeSpec

_MEAN = 2**-0.5  # of two parts, so that their sum has the variance of one


class LayerInputs:
    """Those of one stage's layers, side by side."""

    def __init__(self, load: Loader, model: ModelSpec, layers: Span) -> None:
        assert model.layer_inputs is not None
        spec = model.layer_inputs
        own = Cut(layers, len(model.layers)) * spec.width
        self._ops, self._width = load.ops, spec.width
        self._columns = slice(own.span.start, own.span.stop)
        # Whole rows, or the scales of `--quantize` would depend on the stages.
        self._embedding = Embedding(load, spec.embedding, spec.vocab_size, own.of)
        self._projection = Linear(load, {spec.projection: own}, model.hidden_size)
        self._norm = (load.norm(spec.norm, spec.width) * _MEAN).repeat(len(layers), 1)
        # The projection is divided by sqrt(hidden_size) before its norm, which only eps notices.
        self._eps = model.norm_eps * model.hidden_size

    def __call__(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        ops, projected = self._ops, self._projection(embedded)
        squares = ops.head_squares(projected, self._width)
        looked_up = self._embedding.embed(tokens, self._width**0.5 * _MEAN)[:, self._columns]
        return ops.add(ops.span_norm(projected, squares, self._norm, self._eps, 1), looked_up)


def layer_input_branch(load: Loader, layer: LayerSpec, model: ModelSpec, index: int) -> Branch:
    """A small MLP whose gate reads the stream as it is, and opens to the `index`-th input."""
    assert model.layer_inputs is not None
    assert layer.mlp is not None
    ops, spec, hidden = load.ops, model.layer_inputs, model.hidden_size
    gate = Linear(load, {spec.gate: spec.width}, hidden)
    output = Linear(load, {spec.output: hidden}, spec.width)
    activate = activation(ops, layer.mlp.expert if isinstance(layer.mlp, MoeSpec) else layer.mlp)

    def compute(_: Tensor, stream: Stream) -> Tensor:
        assert stream.layer_inputs is not None
        own = stream.layer_inputs[:, index * spec.width : (index + 1) * spec.width]
        return output(activate(ops.concatenate([gate(stream.residual), own])))

    return Branch(load.place(torch.ones(hidden)), compute, load.norm(spec.output_norm, hidden))
