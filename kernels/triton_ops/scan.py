"""The Mamba-2 recurrence. A program keeps one head's state in registers through all its rows.

`scan_rows` takes a row at a time. `scan_chunks` takes many on tensor cores, in the state-space dual
form, with no pass through memory between chunks.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from splitserve.kernels.ops import Batch, MambaState, ScanWeights
from splitserve.kernels.triton_ops.language import (
    Rows,
    cells,
    device_function,
    dot,
    finite_rows,
    kernel,
    load_wide,
    log1p,
    nan_unless,
    rows_of,
    silu,
)
from splitserve.kernels.triton_ops.launcher import Launcher
from splitserve.kernels.triton_ops.tuning import dot_size

_LONGEST_STEPWISE = 8
_COPIERS = 8  # programs for each sequence
_AT_ONCE = tl.constexpr(1024)


class Slots(NamedTuple):
    data: tl.tensor
    slot_stride: tl.tensor
    head_stride: tl.tensor
    copies: tl.tensor  # [sequences, heads, state]: the sources that another sequence overwrites
    copied: tl.tensor  # [sequences], whether each has a copy
    heads: tl.constexpr
    head_dim: tl.constexpr
    groups: tl.constexpr
    state_size: tl.constexpr


class Mixer(NamedTuple):
    dt_bias: tl.tensor
    a: tl.tensor
    d: tl.tensor
    least_step: tl.tensor
    most_step: tl.tensor


class ScanOps(Launcher):
    def scan(
        self,
        xbc: Tensor,
        dt: Tensor,
        gate: Tensor,
        state: MambaState,
        batch: Batch,
        weights: ScanWeights,
    ) -> tuple[Tensor, Tensor]:
        rows, sequences = len(xbc), len(batch.state_sources)
        y, squares = self.empty(*gate.shape), self.empty(rows, state.heads, torch.float32)
        slots = Slots._make(
            [
                state.ssm,
                *state.ssm.stride()[:2],
                self._workspace(sequences, *state.ssm.shape[1:]),
                self._workspace(sequences, dtype=torch.int32),
                *map(tl.constexpr, (state.heads, state.head_dim, state.groups, state.state_size)),
            ]
        )
        layout = slots, batch.row_starts, batch.state_sources, batch.state_targets
        self._launch(save_sources, (sequences, min(_COPIERS, state.heads)), *layout, rows)

        mixer = Mixer(weights.dt_bias, weights.a, weights.d, *map(float, weights.dt_limits))
        chunked = not (batch.decode_only or self._deterministic)
        padded = dot_size(state.state_size), dot_size(state.head_dim)
        arguments = (
            *layout,
            *map(rows_of, (y, squares, xbc, dt, gate)),
            mixer,
            _LONGEST_STEPWISE if chunked else rows,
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
def _state_at(slots: Slots, slot: tl.tensor, head: tl.tensor) -> tl.tensor:
    return (
        slots.data + slot.to(tl.int64) * slots.slot_stride + head.to(tl.int64) * slots.head_stride
    )


@device_function
def _copy_at(slots: Slots, sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    size: tl.constexpr = slots.state_size * slots.head_dim
    return slots.copies + (sequence.to(tl.int64) * slots.heads + head) * size


@kernel("row_starts", "sources", "targets", "rows")
def save_sources(
    slots: Slots, row_starts: tl.tensor, sources: tl.tensor, targets: tl.tensor, rows: tl.tensor
) -> None:
    """Programs run in no order, so a source that another sequence writes is read from a copy."""
    size: tl.constexpr = slots.state_size * slots.head_dim
    sequence, lane = tl.program_id(0), tl.arange(0, _AT_ONCE)
    source = tl.load(sources + sequence)
    first_row, stop_row = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    clashes = tl.zeros([_AT_ONCE], tl.int32)
    for start in range(0, rows, _AT_ONCE):
        row = start + lane
        foreign = (row < first_row) | ((row >= stop_row) & (row < rows))
        clashes |= (tl.load(targets + row, foreign, other=-1) == source).to(tl.int32)
    endangered = (source >= 0) & (tl.max(clashes) > 0)
    tl.store(slots.copied + sequence, endangered.to(tl.int32))
    if endangered:
        for head in range(tl.program_id(1), slots.heads, tl.num_programs(1)):
            index = tl.cast(head, tl.int32)
            for start in range(0, size, _AT_ONCE):
                at = start + lane
                values = tl.load(_state_at(slots, source, index) + at, at < size)
                tl.store(_copy_at(slots, sequence, index) + at, values, at < size)


@device_function
def _starting_state(
    slots: Slots, sources: tl.tensor, offsets: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    head, sequence = tl.program_id(0), tl.program_id(1)
    source, copied = tl.load(sources + sequence), tl.load(slots.copied + sequence) > 0
    start = tl.where(copied, _copy_at(slots, sequence, head), _state_at(slots, source, head))
    return load_wide(start + offsets, mask & (source >= 0))


@device_function
def _columns(slots: Slots, head: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where the head's x, B and C begin in a row."""
    b = slots.heads * slots.head_dim + head // (slots.heads // slots.groups) * slots.state_size
    return head * slots.head_dim, b, b + slots.groups * slots.state_size


@device_function
def _step_size(dt: tl.tensor, mixer: Mixer) -> tl.tensor:
    """Comparisons keep a NaN, which a minimum would drop."""
    step = tl.where(dt > 20, dt, log1p(tl.exp(dt)))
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
    state = _starting_state(slots, sources, offsets, in_state & in_head)
    x_column, b_column, c_column = _columns(slots, head)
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
            tl.store(_state_at(slots, target, head) + offsets, state, in_state & in_head)
        out = (tl.sum(c * state, axis=0)[None, :] + d * x) * silu(gates)
        tl.store(y.data + row * y.stride + x_column + p, out, in_head)
        tl.store(squares.data + row * squares.stride + head, tl.sum(tl.sum(out * out, axis=1)))


@device_function
def _through_next_target(targets: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """The end of the rows from `start` up to one that has a target, or else `stop`."""
    while start < stop:
        row = start + tl.arange(0, _AT_ONCE)
        marked = tl.load(targets + row, row < stop, other=-1) >= 0
        stop = tl.min(tl.where(marked, row + 1, stop))
        start += _AT_ONCE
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
    state = _starting_state(slots, sources, offsets, in_state[:, None] & in_head)
    x_column, b_column, c_column = _columns(slots, head)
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
            tl.store(_state_at(slots, target, head) + offsets, state, in_state[:, None] & in_head)
        start = stop
