"""The Mamba-2 mixer."""

import torch
from torch import Tensor

from splitserve.common.models.layers.recurrent import load_conv, recurrent_state
from splitserve.common.models.linear import Linear
from splitserve.common.models.loader import Loader, bands
from splitserve.common.spec.model import MambaSpec, ModelSpec
from splitserve.kernels.ops import Batch, Pages, ScanWeights


class Mamba:
    def __init__(self, load: Loader, spec: MambaSpec, model: ModelSpec) -> None:
        load = load.under(spec.module)
        self._ops = load.ops
        self._collectives = load.collectives
        self._spec = spec
        self._norm_eps = model.norm_eps
        partition = load.partition
        heads, groups = partition.heads(spec.heads, spec.groups)
        x, b = heads * spec.head_dim, groups * spec.state_size
        gate, c, dt = x, b, heads

        self._input = Linear(
            load, {"in_proj": bands(gate, x, b, c, dt)}, model.hidden_size, spec.projection_bias
        )
        self._input_widths = [len(gate), len(x) + len(b) + len(c), len(dt)]
        self._conv = load_conv(load, "conv1d", bands(x, b, c), spec.taps, spec.conv_bias)
        self._scan = ScanWeights(
            dt_bias=load.vector("dt_bias", heads),
            a=-torch.exp(load.vector("A_log", heads)),
            d=load.vector("D", heads),
            dt_limits=spec.step_limits,
        )
        self._norm = load.norm("norm", x).view(len(heads), spec.head_dim)
        shares = partition.head_shares(spec.heads, spec.groups)
        y = [share * spec.head_dim for share in shares]
        self._output = Linear(load, {"out_proj": model.hidden_size}, y, spec.projection_bias)

        # With more columns than groups, a group's norm spans several columns' heads.
        self._shares = shares if len(shares) > spec.groups else None
        self._first_square = heads.span.start if self._shares else 0

    def __call__(self, x: Tensor, states: dict[str, Pages], batch: Batch) -> Tensor:
        ops, spec = self._ops, self._spec
        state = recurrent_state(states, spec.head_dim)
        gate, xbc, dt = self._input(x).split_with_sizes(self._input_widths, dim=1)
        xbc = ops.causal_conv(xbc, state, batch, *self._conv)
        y, squares = ops.scan(xbc, dt, gate, state, batch, self._scan)
        if self._shares:
            squares = self._collectives.all_gather(squares, self._shares)
        span = spec.heads // spec.groups
        y = ops.span_norm(y, squares, self._norm, self._norm_eps, span, self._first_square)
        return self._output(y)
