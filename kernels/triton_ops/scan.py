"""The Mamba-2 recurrence. A program keeps one head's state in registers through all its rows.

`scan_rows` takes a row at a time. `scan_chunks` takes many on tensor cores, in the state-space dual
form, with no pass through memory between chunks.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from splitserve.kernels.ops import Batch, RecurrentState, ScanWeights
from splitserve.kernels.triton_ops.language import (
    Rows,
    cells,
    device_function,
    dot,
    finite_rows,
    kernel,
    load_wide,
    nan_unless,
    rows_of,
    silu,
    softplus,
)
from splitserve.kernels.triton_ops.slots import (
    AT_ONCE,
    LONGEST_STEPWISE,
    SlotOps,
    Slots,
    band_columns,
    starting_state,
    state_at,
)
from splitserve.kernels.triton_ops.tuning import dot_size


class Mixer(NamedTuple):
    dt_bias: tl.tensor
    a: tl.tensor
    d: tl.tensor
    least_step: tl.tensor
    most_step: tl.tensor


class ScanOps(SlotOps):
    def scan(
        self,
        xbc: Tensor,
        dt: Tensor,
        gate: Tensor,
        state: RecurrentState,
        batch: Batch,
        weights: ScanWeights,
    ) -> tuple[Tensor, Tensor]:
        rows, sequences = len(xbc), len(batch.state_sources)
        y, squares = self.empty(*gate.shape), self.empty(rows, state.heads, torch.float32)
        layout = self._state_layout(state, batch)

        mixer = Mixer(weights.dt_bias, weights.a, weights.d, *map(float, weights.dt_limits))
        chunked = not (batch.decode_only or self.is_invariant)
        padded = dot_size(state.state_size), dot_size(state.head_dim)
        arguments = (
            *layout,
            *map(rows_of, (y, squares, xbc, dt, gate)),
            mixer,
            LONGEST_STEPWISE if chunked else rows,
            *padded,
        )
        grid, floats = (state.heads, sequences), padded[0] * padded[1]
        self._launch(scan_rows, grid, *arguments, warps=min(max(floats // 1024, 1), 16))
        if chunked:
            tile = self._gpu.scan_tile(floats, wide=xbc.dtype != torch.bfloat16)
            self._launch(
                scan_chunks, grid, *arguments, tile.m, warps=tile.warps, stages=tile.stages
            )
        return y, squares


@device_function
def _step_size(dt: tl.tensor, mixer: Mixer) -> tl.tensor:
    """Comparisons keep a NaN, which a minimum would drop."""
    step = softplus(dt)
    step = tl.where(step < mixer.least_step, mixer.least_step, step)
    return tl.where(step > mixer.most_step, mixer.most_step, step)


@kernel("row_starts", "sources", "targets", "longest_stepwise")
def scan_rows(
    slots: Slots,
    row_starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    y: Rows,
    squares: Rows,
    xbc: Rows,
    dt: Rows,
    gate: Rows,
    mixer: Mixer,
    longest_stepwise: tl.tensor,
    padded_state: tl.constexpr,
    padded_dim: tl.constexpr,
) -> None:
    head, sequence = tl.program_id(0), tl.program_id(1)
    first_row, stop_row = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    if (first_row == stop_row) | (stop_row - first_row > longest_stepwise):
        return
    n, p = tl.arange(0, padded_state)[:, None], tl.arange(0, padded_dim)[None, :]
    in_state, in_head = n < slots.state_size, p < slots.head_dim
    offsets = n * slots.head_dim + p
    state = starting_state(slots, sources, offsets, in_state & in_head)
    x_column, b_column, c_column = band_columns(slots, head)
    dt_bias, a, d = tl.load(mixer.dt_bias + head), tl.load(mixer.a + head), tl.load(mixer.d + head)

    for index in range(first_row, stop_row):
        row = tl.cast(index, tl.int64)
        inputs, target = xbc.data + row * xbc.stride, tl.load(targets + row)
        x = load_wide(inputs + x_column + p, in_head)
        b, c = (
            load_wide(inputs + b_column + n, in_state),
            load_wide(inputs + c_column + n, in_state),
        )
        gates = load_wide(gate.data + row * gate.stride + x_column + p, in_head)
        step = _step_size(tl.load(dt.data + row * dt.stride + head).to(tl.float32) + dt_bias, mixer)
        state = tl.fma(b, step * x, state * tl.exp(step * a))
        if target >= 0:
            tl.store(state_at(slots, target, head) + offsets, state, in_state & in_head)
        out = (tl.sum(c * state, axis=0)[None, :] + d * x) * silu(gates)
        tl.store(y.data + row * y.stride + x_column + p, out, in_head)
        tl.store(squares.data + row * squares.stride + head, tl.sum(tl.sum(out * out, axis=1)))


@device_function
def _through_next_target(targets: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """The end of the rows from `start` up to one that has a target, or else `stop`."""
    while start < stop:
        row = start + tl.arange(0, AT_ONCE)
        marked = tl.load(targets + row, row < stop, other=-1) >= 0
        stop = tl.min(tl.where(marked, row + 1, stop))
        start += AT_ONCE
    return stop


@kernel("row_starts", "sources", "targets", "longest_stepwise")
def scan_chunks(
    slots: Slots,
    row_starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    y: Rows,
    squares: Rows,
    xbc: Rows,
    dt: Rows,
    gate: Rows,
    mixer: Mixer,
    longest_stepwise: tl.tensor,
    padded_state: tl.constexpr,
    padded_dim: tl.constexpr,
    chunk: tl.constexpr,
) -> None:
    # A state can outgrow float16.
    operand: tl.constexpr = tl.bfloat16 if xbc.data.dtype.element_ty == tl.bfloat16 else tl.float32
    head, sequence = tl.program_id(0), tl.program_id(1)
    start, stop_row = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    if stop_row - start <= longest_stepwise:
        return
    n, p, at = tl.arange(0, padded_state), tl.arange(0, padded_dim), tl.arange(0, chunk)
    in_state, in_head = n < slots.state_size, (p < slots.head_dim)[None, :]
    offsets = n[:, None] * slots.head_dim + p[None, :]
    state = starting_state(slots, sources, offsets, in_state[:, None] & in_head)
    x_column, b_column, c_column = band_columns(slots, head)
    dt_bias, a, d = tl.load(mixer.dt_bias + head), tl.load(mixer.a + head), tl.load(mixer.d + head)

    # The state exists only between chunks, so a chunk ends at every row that has a target.
    while start < stop_row:
        stop = _through_next_target(targets, start, stop_row)
        # Hoisting addresses out of the loop would spill registers.
        for first in tl.range(start, stop, chunk, disable_licm=True):
            row = first + at
            live, wide_row = row < stop, row.to(tl.int64)
            head_mask, state_mask = live[:, None] & in_head, live[:, None] & in_state[None, :]
            x = load_wide(cells(xbc, row, x_column + p), head_mask)
            b = tl.load(cells(xbc, row, b_column + n), state_mask, other=0.0).to(operand)
            c = tl.load(cells(xbc, row, c_column + n), state_mask, other=0.0).to(operand)
            step = load_wide(dt.data + wide_row * dt.stride + head, live) + dt_bias
            step = tl.where(live, _step_size(step, mixer), 0.0)
            elapsed, whole = tl.cumsum(step * a, 0), tl.sum(step * a)  # logs of the decay
            # An x that is not finite would spoil earlier rows through their weights of 0. Its
            # step can be hidden from them, so that takes the fault.
            sound = finite_rows(x)
            step, x = nan_unless(sound, step), tl.where(sound[:, None], x, 0.0)

            weights = dot(c, tl.trans(b), None) * tl.exp(elapsed[:, None] - elapsed[None, :])
            weights = tl.where(at[:, None] >= at[None, :], weights * step[None, :], 0.0)
            out = dot(c, state.to(operand), None) * tl.exp(elapsed)[:, None]
            out = dot(weights.to(operand), x.to(operand), out) + d * x
            out *= silu(load_wide(cells(gate, row, x_column + p), head_mask))
            tl.store(cells(y, row, x_column + p), out, head_mask)
            tl.store(squares.data + wide_row * squares.stride + head, tl.sum(out * out, 1), live)

            lasting = x * (step * tl.exp(whole - elapsed))[:, None]
            state = dot(tl.trans(b), lasting.to(operand), state * tl.exp(whole))
        target = tl.load(targets + stop - 1)
        if target >= 0:
            tl.store(state_at(slots, target, head) + offsets, state, in_state[:, None] & in_head)
        start = stop
