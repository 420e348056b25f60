"""The parts of the recurrent mixers: Mamba-2, Gated DeltaNet and short convolutions."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.ops import UNIT_LENGTH_EPS, Batch, DeltaWeights, RecurrentState, ScanWeights


class RecurrentOps:
    def causal_conv(
        self,
        xbc: Tensor,
        state: RecurrentState,
        batch: Batch,
        weight: Tensor,
        bias: Tensor | None,
        gates: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        kept, out = len(weight) - 1, xbc.new_empty(xbc.shape)
        xbc = xbc if gates is None else xbc * gates[0]
        bands = [
            torch.unflatten(state.conv_x, 2, (kept, state.head_dim)),
            *torch.unflatten(state.conv_bc, 3, (kept, state.state_size)).unbind(2),
        ]  # x, B and C, each [slots, heads or groups, kept, channels]
        histories = torch.cat(
            [_sources(band, batch).transpose(1, 2).flatten(2) for band in bands], dim=2
        )
        for history, rows in zip(histories, _sequences(batch), strict=True):
            for row in rows:
                window = torch.cat([history, xbc[row, None]])  # [taps, channels]
                out[row], history = (window * weight).sum(dim=0), window[1:]
                if (target := int(batch.state_targets[row])) >= 0:
                    for band, part in zip(bands, _split_bands(history, state), strict=True):
                        band[target] = part.transpose(0, 1)
        out = out if bias is None else out + bias
        return functional.silu(out) if gates is None else out * gates[1]

    def scan(
        self,
        xbc: Tensor,
        dt: Tensor,
        gate: Tensor,
        state: RecurrentState,
        batch: Batch,
        weights: ScanWeights,
    ) -> tuple[Tensor, Tensor]:
        x, b, c = _by_head(xbc, state)
        steps = functional.softplus(dt + weights.dt_bias).clamp(*weights.dt_limits)[..., None]
        decays, inputs = (steps * weights.a[:, None]).exp(), steps * x
        slots = torch.unflatten(state.ssm, 2, (state.state_size, state.head_dim))
        y = x * weights.d[:, None]  # [rows, heads, head_dim]
        for ssm, rows in zip(_sources(slots, batch), _sequences(batch), strict=True):
            for row in rows:
                ssm = ssm * decays[row, ..., None] + b[row, ..., None] * inputs[row, :, None]
                y[row] += (c[row, ..., None] * ssm).sum(dim=1)
                if (target := int(batch.state_targets[row])) >= 0:
                    slots[target] = ssm
        y *= torch.unflatten(functional.silu(gate), 1, y.shape[1:])
        return y.flatten(1), y.square().sum(dim=2)

    def delta_rule(
        self,
        vkq: Tensor,
        dt: Tensor,
        beta: Tensor,
        gate: Tensor,
        state: RecurrentState,
        batch: Batch,
        weights: DeltaWeights,
    ) -> Tensor:
        values, *pair = _by_head(vkq, state)
        keys, queries = (x * (x.square().sum(2, True) + UNIT_LENGTH_EPS).rsqrt() for x in pair)
        steps = torch.unflatten(functional.softplus(dt + weights.dt_bias), 1, (state.heads, -1))
        decays = (steps * weights.a[:, None]).exp()[..., None]
        rates = beta.sigmoid()[..., None]
        slots = torch.unflatten(state.ssm, 2, (state.state_size, state.head_dim))
        y = torch.zeros_like(values)  # [rows, heads, head_dim]
        for ssm, rows in zip(_sources(slots, batch), _sequences(batch), strict=True):
            for row in rows:
                ssm, key = ssm * decays[row], keys[row, ..., None]
                ssm = ssm + key * (rates[row] * (values[row] - (key * ssm).sum(dim=1)))[:, None]
                y[row] = (queries[row, ..., None] * ssm).sum(dim=1) * state.state_size**-0.5
                if (target := int(batch.state_targets[row])) >= 0:
                    slots[target] = ssm
        y = functional.rms_norm(y, [state.head_dim], eps=weights.eps) * weights.norm
        return y.flatten(1) * (gate.sigmoid() if weights.sigmoid_gate else functional.silu(gate))

    def span_norm(
        self, y: Tensor, squares: Tensor, weight: Tensor, eps: float, span: int, first: int = 0
    ) -> Tensor:
        heads, head_dim = weight.shape
        means = torch.unflatten(squares, 1, (-1, span)).sum(dim=2) / (span * head_dim)
        spans = torch.arange(first, first + heads, device=y.device) // span
        scales = (means + eps).rsqrt()[:, spans, None]
        return (torch.unflatten(y, 1, (heads, head_dim)) * scales * weight).flatten(1)


def _sequences(batch: Batch) -> Iterator[range]:
    return itertools.starmap(range, itertools.pairwise(batch.row_starts.tolist()))


def _sources(slots: Tensor, batch: Batch) -> Tensor:
    """A copy of each sequence's starting state."""
    resumed = batch.state_sources >= 0
    states = slots.new_zeros(len(resumed), *slots.shape[1:])
    states[resumed] = slots[batch.state_sources[resumed]]
    return states


def _split_bands(xbc: Tensor, state: RecurrentState) -> list[Tensor]:
    """x as [rows, heads, head_dim]; B and C as [rows, groups, state_size]."""
    x, bc = xbc.tensor_split([state.heads * state.head_dim], dim=1)
    b, c = torch.unflatten(bc, 1, (2, state.groups, state.state_size)).unbind(1)
    return [torch.unflatten(x, 1, (state.heads, state.head_dim)), b, c]


def _by_head(xbc: Tensor, state: RecurrentState) -> list[Tensor]:
    """As `_split_bands`, with a B and a C for each head."""
    x, *grouped = _split_bands(xbc, state)
    return [x, *(band.repeat_interleave(state.heads // state.groups, dim=1) for band in grouped)]
