"""The gated short convolution of LFM2."""

from torch import Tensor

from splitserve.common.models.layers.recurrent import load_conv, recurrent_state
from splitserve.common.models.linear import Linear
from splitserve.common.models.loader import Loader, bands
from splitserve.common.spec.model import ModelSpec, ShortConvSpec
from splitserve.kernels.ops import Batch, Pages


class ShortConv:
    def __init__(self, load: Loader, spec: ShortConvSpec, model: ModelSpec) -> None:
        load = load.under(spec.module)
        self._ops = load.ops
        self._head_dim = spec.head_dim
        own = load.partition.heads(spec.heads, spec.heads)[0] * spec.head_dim
        self._input = Linear(load, {"in_proj": bands(own, own, own)}, model.hidden_size, spec.bias)
        self._conv = load_conv(load, "conv", own, spec.taps, spec.bias)
        channels = load.partition.head_shares(spec.heads, spec.heads, spec.head_dim)
        self._output = Linear(load, {"out_proj": model.hidden_size}, channels, spec.bias)

    def __call__(self, x: Tensor, states: dict[str, Pages], batch: Batch) -> Tensor:
        state = recurrent_state(states, self._head_dim)
        input_gate, output_gate, x = self._input(x).tensor_split(3, dim=1)
        gates = input_gate, output_gate
        return self._output(self._ops.causal_conv(x, state, batch, *self._conv, gates))
