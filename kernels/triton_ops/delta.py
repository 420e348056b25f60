"""The gated delta rule. A program keeps some columns of a head's state in registers.

`delta_rows` takes a row at a time. Longer sequences go in chunks on tensor cores. What a row writes
depends on what the chunk's earlier rows wrote, through a triangular system that does not involve
the state. So `invert_chunks` inverts every chunk's system at once, which leaves `delta_chunks` only
products as it carries the state from chunk to chunk. That needs one decay for a whole state, so a
state whose rows each have their own always takes a row at a time.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from splitserve.kernels.ops import UNIT_LENGTH_EPS, Batch, DeltaWeights, RecurrentState
from splitserve.kernels.triton_ops.language import (
    Rows,
    cells,
    device_function,
    dot,
    finite_rows,
    is_finite,
    kernel,
    load_wide,
    locate_tile,
    nan_unless,
    ragged_tiles,
    rows_of,
    sigmoid,
    silu,
    softplus,
)
from splitserve.kernels.triton_ops.norms import NormOps
from splitserve.kernels.triton_ops.slots import (
    LONGEST_STEPWISE,
    SlotOps,
    Slots,
    band_columns,
    starting_state,
    state_at,
)
from splitserve.kernels.triton_ops.tuning import dot_size

_EPS = tl.constexpr(UNIT_LENGTH_EPS)


class Inputs(NamedTuple):
    vkq: Rows
    dt: Rows
    beta: Rows
    gate: Rows
    dt_bias: tl.tensor
    a: tl.tensor
    decays_by_row: tl.constexpr


class Outputs(NamedTuple):
    y: Rows  # gated, and not yet normed
    squares: Rows  # of each program's columns, before the gate
    columns: tl.constexpr  # of a head, in one program
    sigmoid_gate: tl.constexpr


class Chunks(NamedTuple):
    """What `invert_chunks` leaves for each head of each of `ragged_tiles`."""

    inverses: tl.tensor  # [chunk, chunk]: what each row writes, from the rows' errors
    scores: tl.tensor  # [chunk, chunk]: what each row's query reads of those writes
    factors: tl.tensor  # [4, chunk]: log decay since the chunk began, rate, key and query scales


class DeltaOps(NormOps, SlotOps):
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
        rows, sequences, heads = len(vkq), len(batch.state_sources), state.heads
        tile = self._gpu.delta_tile(wide=vkq.dtype != torch.bfloat16)
        parts = 1 if state.head_dim % tile.n else state.head_dim // tile.n
        columns = state.head_dim // parts
        y, squares = self.empty(*gate.shape), self.empty(rows, heads * parts, torch.float32)
        layout = self._state_layout(state, batch)
        decays = weights.dt_bias, weights.a, tl.constexpr(weights.decays_by_row)
        inputs = Inputs._make([*map(rows_of, (vkq, dt, beta, gate)), *decays])
        constants = map(tl.constexpr, (columns, weights.sigmoid_gate))
        outputs = Outputs._make([rows_of(y), rows_of(squares), *constants])

        chunked = not (batch.decode_only or self.is_invariant or weights.decays_by_row)
        padded = dot_size(state.state_size), dot_size(columns)
        shared = inputs, LONGEST_STEPWISE if chunked else rows, padded[0]
        grid, arguments = (heads, sequences, parts), (*layout, *shared, padded[1], outputs)
        warps = min(max(padded[0] * padded[1] // 1024, 1), 16)
        self._launch(delta_rows, grid, *arguments, warps=warps)
        if chunked:
            count, chunk = ragged_tiles(rows, sequences, tile.m), tile.m
            # A state can outgrow float16.
            operand = torch.bfloat16 if vkq.dtype == torch.bfloat16 else torch.float32
            chunks = Chunks(
                self._workspace(count, heads, chunk, chunk, dtype=operand),
                self._workspace(count, heads, chunk, chunk, dtype=operand),
                self._workspace(count, heads, 4, chunk),
            )
            where = (*layout[:2], sequences, *shared, chunks, chunk, chunk.bit_length() - 1)
            self._launch(invert_chunks, (count, heads), *where, warps=tile.warps)
            self._launch(
                delta_chunks, grid, *arguments, chunks, chunk, warps=tile.warps, stages=tile.stages
            )
        return self.span_norm(y, squares, weights.norm.view(-1, columns), weights.eps, parts)


@device_function
def _log_decay_and_rate(
    inputs: Inputs, head: tl.tensor, row: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    dt = load_wide(inputs.dt.data + row * inputs.dt.stride + head, live)
    beta = load_wide(inputs.beta.data + row * inputs.beta.stride + head, live)
    log_decay = softplus(dt + tl.load(inputs.dt_bias + head)) * tl.load(inputs.a + head)
    return tl.where(live, log_decay, 0.0), 1 / (1 + tl.exp(-beta))


@device_function
def _inverse_length(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, axis) + _EPS)


@device_function
def _emit(
    outputs: Outputs,
    gate: Rows,
    y: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
) -> None:
    """Stores [rows, padded columns] of this program's part of the output."""
    part, p = tl.program_id(0) * tl.num_programs(2) + tl.program_id(2), tl.arange(0, y.shape[1])
    column, mask = part * outputs.columns + p, live[:, None] & (p < outputs.columns)[None, :]
    gates = load_wide(cells(gate, row, column), mask)
    gated = y * (sigmoid(gates) if outputs.sigmoid_gate else silu(gates))
    tl.store(cells(outputs.y, row, column), gated, mask)
    squares = outputs.squares.data + row.to(tl.int64) * outputs.squares.stride + part
    tl.store(squares, tl.sum(y * y, 1), live)


@kernel("row_starts", "sources", "targets", "longest_stepwise")
def delta_rows(
    slots: Slots,
    row_starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    inputs: Inputs,
    longest_stepwise: tl.tensor,
    padded_state: tl.constexpr,
    padded_columns: tl.constexpr,
    outputs: Outputs,
) -> None:
    head, sequence = tl.program_id(0), tl.program_id(1)
    first_row, stop_row = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    if (first_row == stop_row) | (stop_row - first_row > longest_stepwise):
        return
    n, p = tl.arange(0, padded_state)[:, None], tl.arange(0, padded_columns)[None, :]
    in_state, in_part = n < slots.state_size, p < outputs.columns
    p += tl.program_id(2) * outputs.columns
    offsets = n * slots.head_dim + p
    state = starting_state(slots, sources, offsets, in_state & in_part)
    v_column, k_column, q_column = band_columns(slots, head)

    for index in range(first_row, stop_row):
        row = tl.cast(index, tl.int64)
        vkq, target = inputs.vkq.data + row * inputs.vkq.stride, tl.load(targets + row)
        v, k = load_wide(vkq + v_column + p, in_part), load_wide(vkq + k_column + n, in_state)
        q = load_wide(vkq + q_column + n, in_state)
        log_decay, rate = _log_decay_and_rate(inputs, head, row, row < stop_row)
        k *= _inverse_length(k, 0)[None, :]
        q *= _inverse_length(q, 0)[None, :] * slots.state_size**-0.5
        if inputs.decays_by_row:
            own = head * slots.state_size + n
            dt = load_wide(inputs.dt.data + row * inputs.dt.stride + own, in_state)
            steps = softplus(dt + load_wide(inputs.dt_bias + own, in_state))
            state *= tl.exp(steps * tl.load(inputs.a + head))
        else:
            state *= tl.exp(log_decay)
        state = tl.fma(k, rate * (v - tl.sum(k * state, 0)[None, :]), state)
        if target >= 0:
            tl.store(state_at(slots, target, head) + offsets, state, in_state & in_part)
        alone = row + tl.arange(0, 1)
        _emit(outputs, inputs.gate, tl.sum(q * state, 0)[None, :], alone, alone < stop_row)


@device_function
def _keys_and_queries(
    slots: Slots, vkq: Rows, head: tl.tensor, row: tl.tensor, live: tl.tensor, n: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """As they are stored, so that tensor cores get them unrounded."""
    _, k_column, q_column = band_columns(slots, head)
    mask = live[:, None] & (n < slots.state_size)[None, :]
    k = tl.load(cells(vkq, row, k_column + n), mask, other=0.0)
    return k, tl.load(cells(vkq, row, q_column + n), mask, other=0.0)


@device_function
def _chunk_at(
    chunks: Chunks, index: tl.tensor, chunk: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Pointers to the two matrices, and to the first of the factors."""
    at, index = tl.arange(0, chunk), index.to(tl.int64)
    square = index * chunk * chunk + (at[:, None] * chunk + at[None, :])
    return chunks.inverses + square, chunks.scores + square, chunks.factors + index * 4 * chunk + at


@kernel("row_starts", "sequences", "longest_stepwise")
def invert_chunks(
    slots: Slots,
    row_starts: tl.tensor,
    sequences: tl.tensor,
    inputs: Inputs,
    longest_stepwise: tl.tensor,
    padded_state: tl.constexpr,
    chunks: Chunks,
    chunk: tl.constexpr,
    doublings: tl.constexpr,
) -> None:
    # The matrices' entries are at most about 1, so float16 has the range and the better precision.
    narrow: tl.constexpr = chunks.inverses.dtype.element_ty == tl.bfloat16
    operand: tl.constexpr = tl.float16 if narrow else tl.float32
    head = tl.program_id(1)
    sequence, first = locate_tile(tl.program_id(0), row_starts, sequences, 1, chunk)
    first_row = tl.load(row_starts + sequence)
    rows = tl.load(row_starts + sequence + 1) - first_row
    if (first >= rows) | (rows <= longest_stepwise):
        return
    at = tl.arange(0, chunk)
    row, live = (first_row + first + at).to(tl.int64), first + at < rows
    k, q = _keys_and_queries(slots, inputs.vkq, head, row, live, tl.arange(0, padded_state))
    log_decay, rate = _log_decay_and_rate(inputs, head, row, live)
    elapsed, k_scale = tl.cumsum(log_decay, 0), _inverse_length(k, 1)
    q_scale = _inverse_length(q, 1) * slots.state_size**-0.5
    inverses, scores, factors = _chunk_at(chunks, tl.program_id(0) * slots.heads + head, chunk)
    tl.store(factors, elapsed)
    tl.store(factors + chunk, rate)
    tl.store(factors + 2 * chunk, k_scale)
    tl.store(factors + 3 * chunk, q_scale)

    later, earlier = at[:, None], at[None, :]
    lasting = tl.exp(elapsed[:, None] - elapsed[None, :]) * k_scale[None, :]
    read = dot(q, tl.trans(k), None) * q_scale[:, None] * lasting
    tl.store(scores, tl.where(later >= earlier, read, 0.0))
    system = dot(k, tl.trans(k), None) * (rate * k_scale)[:, None] * lasting
    system = tl.where((later > earlier) & is_finite(system), system, 0.0)  # see `delta_chunks`

    # Each round joins pairs of inverted diagonal blocks. A series in powers of the system would
    # take as many products, but its terms grow huge where keys repeat.
    inverse = tl.where(later == earlier, 1.0, tl.where((later ^ earlier) == 1, -system, 0.0))
    for doubling in tl.static_range(1, doublings):
        between = tl.where((later ^ earlier) >> doubling == 1, -system, 0.0).to(operand)
        blocks = inverse.to(operand)
        inverse = dot(dot(blocks, between, None).to(operand), blocks, inverse)
    tl.store(inverses, inverse)


@device_function
def _state_after(
    last: tl.tensor, state: tl.tensor, k: tl.tensor, writes: tl.tensor, elapsed: tl.tensor
) -> tl.tensor:
    """The state after row `last` of a chunk, whose later keys must be zeros."""
    at = tl.arange(0, elapsed.shape[0])
    whole = tl.sum(tl.where(at == last, elapsed, 0.0))
    lasting = tl.where((at <= last)[:, None], writes * tl.exp(whole - elapsed)[:, None], 0.0)
    return dot(tl.trans(k), lasting.to(k.dtype), state * tl.exp(whole))


@kernel("row_starts", "sources", "targets", "longest_stepwise")
def delta_chunks(
    slots: Slots,
    row_starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    inputs: Inputs,
    longest_stepwise: tl.tensor,
    padded_state: tl.constexpr,
    padded_columns: tl.constexpr,
    outputs: Outputs,
    chunks: Chunks,
    chunk: tl.constexpr,
) -> None:
    operand: tl.constexpr = chunks.inverses.dtype.element_ty
    head, sequence = tl.program_id(0), tl.program_id(1)
    first_row, stop_row = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    if stop_row - first_row <= longest_stepwise:
        return
    n, p, at = tl.arange(0, padded_state), tl.arange(0, padded_columns), tl.arange(0, chunk)
    in_part = (p < outputs.columns)[None, :]
    p += tl.program_id(2) * outputs.columns
    offsets, in_state = n[:, None] * slots.head_dim + p[None, :], (n < slots.state_size)[:, None]
    state = starting_state(slots, sources, offsets, in_state & in_part)
    v_column, _, _ = band_columns(slots, head)

    # Hoisting addresses out of the loop would spill registers.
    for first in tl.range(first_row, stop_row, chunk, disable_licm=True):
        row = first + at
        live, index = row < stop_row, (first // chunk + sequence) * slots.heads + head
        inverses, scores, factors = _chunk_at(chunks, index, chunk)
        k, q = _keys_and_queries(slots, inputs.vkq, head, row, live, n)
        k, q, before = k.to(operand), q.to(operand), state.to(operand)
        v = load_wide(cells(inputs.vkq, row, v_column + p), live[:, None] & in_part)
        elapsed, rate = tl.load(factors), tl.load(factors + chunk)
        k_scale, q_scale = tl.load(factors + 2 * chunk), tl.load(factors + 3 * chunk)

        recalled = dot(k, before, None) * (k_scale * tl.exp(elapsed))[:, None]
        errors = rate[:, None] * (v - recalled)
        # An error that is not finite would spoil earlier rows through their weights of 0. The
        # decay reaches only later ones, so that takes the fault.
        sound = finite_rows(errors)
        elapsed += tl.cumsum(nan_unless(sound, tl.zeros_like(elapsed)), 0)
        writes = dot(tl.load(inverses), tl.where(sound[:, None], errors, 0.0).to(operand), None)
        y = dot(q, before, None) * (q_scale * tl.exp(elapsed))[:, None]
        _emit(outputs, inputs.gate, dot(tl.load(scores), writes.to(operand), y), row, live)

        writes *= k_scale[:, None]
        marks = tl.where(tl.load(targets + row, live, other=-1) >= 0, at, chunk)
        last = tl.min(marks)
        while last < chunk:
            so_far = tl.where((at <= last)[:, None], k, 0.0).to(operand)
            slot = state_at(slots, tl.load(targets + first + last), head)
            kept = _state_after(last, state, so_far, writes, elapsed)
            tl.store(slot + offsets, kept, in_state & in_part)
            last = tl.min(tl.where(marks > last, marks, chunk))
        state = _state_after(chunk - 1, state, k, writes, elapsed)
