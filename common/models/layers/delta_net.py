"""The mixers of the gated delta rule: Gated DeltaNet, and Kimi Delta Attention."""

from dataclasses import replace

import torch
from torch import Tensor

from splitserve.common.base.spans import Cut, Span
from splitserve.common.models.layers.recurrent import load_conv, recurrent_state
from splitserve.common.models.linear import Linear
from splitserve.common.models.loader import Loader, Rows, bands
from splitserve.common.spec.model import DeltaNetSpec, KimiDeltaSpec, ModelSpec
from splitserve.kernels.ops import Batch, DeltaWeights, Pages


class DeltaNet:
    def __init__(self, load: Loader, spec: DeltaNetSpec, model: ModelSpec) -> None:
        load = load.under(spec.module)
        self._ops = load.ops
        self._value_dim = spec.value_dim
        heads, key_heads = load.partition.heads(spec.value_heads, spec.key_heads)
        value, key = heads * spec.value_dim, key_heads * spec.key_dim
        vkq = bands(key, key, value)[::-1]

        inputs: dict[str, Rows] = {"in_proj_qkv": vkq, "in_proj_z": value}
        rates: dict[str, Rows] = {"in_proj_b": heads, "in_proj_a": heads}
        if spec.interleaved:
            q, k, v, z = _interleaved(key_heads, key, key, value, value)
            b, a = _interleaved(key_heads, heads, heads)
            inputs, rates = {"in_proj_qkvz": v + k + q + z}, {"in_proj_ba": b + a}
        self._input = Linear(load, inputs, model.hidden_size)
        self._input_widths = [len(value) + 2 * len(key), len(value)]
        # An error in a decay compounds from token to token, and this matrix is small.
        self._rates = Linear(replace(load, quantize="none"), rates, model.hidden_size)
        self._conv = load_conv(load, "conv1d", vkq, spec.taps)
        self._weights = DeltaWeights(
            dt_bias=load.vector("dt_bias", heads),
            a=-torch.exp(load.vector("A_log", heads)),
            norm=load.vector("norm.weight", spec.value_dim).repeat(len(heads), 1),
            eps=model.norm_eps,
        )
        values = load.partition.head_shares(spec.value_heads, spec.key_heads, spec.value_dim)
        self._output = Linear(load, {"out_proj": model.hidden_size}, values)

    def __call__(self, x: Tensor, states: dict[str, Pages], batch: Batch) -> Tensor:
        ops, state = self._ops, recurrent_state(states, self._value_dim)
        vkq, gate = self._input(x).split_with_sizes(self._input_widths, dim=1)
        beta, dt = self._rates(x).tensor_split(2, dim=1)
        vkq = ops.causal_conv(vkq, state, batch, *self._conv)
        return self._output(ops.delta_rule(vkq, dt, beta, gate, state, batch, self._weights))


class KimiDelta:
    """Its decays and its output gate each pass through a bottleneck as wide as a head."""

    def __init__(self, load: Loader, spec: KimiDeltaSpec, model: ModelSpec) -> None:
        load = load.under(spec.module)
        self._ops = load.ops
        self._head_dim = dim = spec.head_dim
        heads, _ = load.partition.heads(spec.heads, spec.heads)
        own, hidden, unrounded = heads * dim, model.hidden_size, replace(load, quantize="none")
        self._input = Linear(load, {f"{part}_proj": own for part in "vkq"}, hidden)
        narrow: dict[str, Rows] = {"f_a_proj": dim, "g_a_proj": dim, "b_proj": heads}
        self._narrow = Linear(unrounded, narrow, hidden)
        self._steps = Linear(unrounded, {"f_b_proj": own}, dim)
        self._gate = Linear(load, {"g_b_proj": own}, dim)
        if load.has("conv1d.weight"):  # as `transformers` holds them
            self._conv, _ = load_conv(load, "conv1d", bands(own, own, own)[::-1], spec.taps)
        else:
            parts = [load_conv(load, f"{part}_conv1d", own, spec.taps)[0] for part in "vkq"]
            self._conv = torch.cat(parts, dim=1)
        rates = load.place(load.weights.read(f"{load.prefix}A_log", 1, 1, heads, 1))
        self._weights = DeltaWeights(
            dt_bias=load.vector("dt_bias", own),
            a=-torch.exp(rates.flatten()),
            norm=load.vector("o_norm.weight", dim).repeat(len(heads), 1),
            eps=model.norm_eps,
            sigmoid_gate=True,
        )
        values = load.partition.head_shares(spec.heads, spec.heads, dim)
        self._output = Linear(load, {"o_proj": hidden}, values)

    def __call__(self, x: Tensor, states: dict[str, Pages], batch: Batch) -> Tensor:
        ops, dim, state = self._ops, self._head_dim, recurrent_state(states, self._head_dim)
        vkq = ops.causal_conv(self._input(x), state, batch, self._conv, None)
        steps, gate, beta = self._narrow(x).tensor_split([dim, 2 * dim], dim=1)
        dt, gate = self._steps(steps), self._gate(gate)
        return self._output(ops.delta_rule(vkq, dt, beta, gate, state, batch, self._weights))


def _interleaved(groups: Cut, *parts: Cut) -> list[list[Cut]]:
    """Where each part lies in a tensor that has one group's share of every part, then the next."""
    total, offset, found = sum(part.of for part in parts), 0, []
    for part in parts:
        size, cuts = part.of // groups.of, []
        for group in groups.span:
            own = part.span & Span(group, group + 1) * size
            shift = group * (total // groups.of - size) + offset
            cuts.append(Cut(Span(own.start + shift, own.stop + shift), total))
        found.append(cuts)
        offset += size
    return found
