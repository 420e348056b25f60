"""The grouped product of (row, expert) pairs with their experts' matrices.

Pairs are sorted by expert, and each expert's run is padded to whole tiles. Pairs whose expert is
not in the stack form one more run, whose tiles only write zeros.
"""

from functools import partial

import torch
import triton.language as tl
from torch import Tensor

from splitserve.kernels.ops import PackedStack, Plans, planned
from splitserve.kernels.triton_ops.codes import KernelCodes
from splitserve.kernels.triton_ops.language import (
    Rows,
    ceil_div,
    cells,
    device_function,
    kernel,
    load_wide,
    power_of_two,
    rows_of,
)
from splitserve.kernels.triton_ops.matmul import (
    multiply_tile,
    needs_float32,
    own_tile,
    tile_arguments,
)
from splitserve.kernels.triton_ops.quantised_matmul import (
    Inputs,
    QuantisedMatmulOps,
    multiply_units,
)

_PAIRS_AT_ONCE = tl.constexpr(2048)
# With this many experts for each pair, few pairs share one, and sorting costs more than it saves.
_SPARSE = 4


class ExpertOps(QuantisedMatmulOps):
    def expert_linear(
        self, x: Tensor, stack: PackedStack, ids: Tensor, first: int = 0, plans: Plans | None = None
    ) -> Tensor:
        pairs, top_k, experts = ids.numel(), ids.shape[1], stack.count
        out = self.empty(pairs, stack.outputs)
        if not pairs or not experts:
            return out.zero_()
        rows_each, pairs_per_row, codes = ceil_div(pairs, experts), pairs // len(x), None
        if stack.quantised is None:
            wide, inputs = needs_float32(x, stack.data), Inputs.of(x)
            tile = self._gpu.matmul_tile(rows_each, wide, self.is_invariant)
        else:
            codes, matrices = self._kernel_codes(stack), None
            if (sources := stack.quantised.sources) is not None:
                matrices, pairs_per_row = (ids - first).clamp(0, experts - 1).flatten(), 1
            inputs = self._inputs(x, len(ids), codes, sources, matrices)
            tile = self._quantised_tile(rows_each, x, codes)
        routed = rows_of(ids), pairs, first, top_k, experts
        order, tile_experts, tiles = None, None, pairs
        if len(ids) > 1 and pairs * _SPARSE > experts:
            key = first, experts, tile.m
            order, tile_experts = planned(plans, key, partial(self._sort, ids, *key))
            tiles = len(tile_experts)
        self._launch(
            multiply_experts,
            (tiles * ceil_div(stack.outputs, tile.n),),
            *routed,
            order=order,
            tile_experts=tile_experts,
            out=rows_of(out),
            x=inputs,
            stack=None if codes else stack.data,
            codes=codes,
            bias=stack.bias,
            tiles=tiles,
            pairs_per_row=pairs_per_row,
            outputs=stack.outputs,
            inputs=stack.inputs,
            depth=tile.stages,
            **tile_arguments(tile),
        )
        return out

    def _sort(self, ids: Tensor, first: int, experts: int, tile_rows: int) -> tuple[Tensor, Tensor]:
        """The pair in each row of each tile, and each tile's expert."""
        pairs, runs = ids.numel(), experts + 1
        routed = rows_of(ids), pairs, first, ids.shape[1], experts
        tiles = min(pairs, (pairs + runs * (tile_rows - 1)) // tile_rows)
        counts, order, tile_experts = (
            self._workspace(size, dtype=torch.int32) for size in (runs, tiles * tile_rows, tiles)
        )
        self._launch(count_pairs, (runs,), *routed, counts, warps=8)
        sizes = tiles, tile_rows, power_of_two(runs)
        self._launch(sort_pairs, (runs,), *routed, counts, order, tile_experts, *sizes, warps=8)
        return order, tile_experts


@device_function
def _run_of(
    pair: tl.tensor,
    ids: Rows,
    pairs: tl.tensor,
    first: tl.tensor,
    top_k: tl.constexpr,
    experts: tl.constexpr,
) -> tl.tensor:
    """The pair's index in the stack; `experts` if it is elsewhere; -1 if there is no such pair."""
    index = tl.load(ids.data + pair // top_k * ids.stride + pair % top_k, pair < pairs) - first
    return tl.where(pair < pairs, tl.where((index >= 0) & (index < experts), index, experts), -1)


@kernel("pairs", "first")
def count_pairs(
    ids: Rows,
    pairs: tl.tensor,
    first: tl.tensor,
    top_k: tl.constexpr,
    experts: tl.constexpr,
    counts: tl.tensor,
) -> None:
    run, found = tl.program_id(0), tl.zeros([_PAIRS_AT_ONCE], tl.int32)
    for start in range(0, pairs, _PAIRS_AT_ONCE):
        pair = start + tl.arange(0, _PAIRS_AT_ONCE)
        found += (_run_of(pair, ids, pairs, first, top_k, experts) == run).to(tl.int32)
    tl.store(counts + run, tl.sum(found))


@kernel("pairs", "first", "tiles")
def sort_pairs(
    ids: Rows,
    pairs: tl.tensor,
    first: tl.tensor,
    top_k: tl.constexpr,
    experts: tl.constexpr,
    counts: tl.tensor,
    order: tl.tensor,
    tile_experts: tl.tensor,
    tiles: tl.tensor,
    tile_rows: tl.constexpr,
    padded_runs: tl.constexpr,
) -> None:
    """Each program places one run. Padding, and the experts of unused tiles, are -1."""
    run, other = tl.program_id(0), tl.arange(0, padded_runs)
    first_tile = tl.sum(tl.cdiv(tl.load(counts + other, other < run, other=0), tile_rows))
    count = tl.load(counts + run)
    stop_tile = first_tile + tl.cdiv(count, tile_rows)
    last = tl.where(run == experts, tiles, stop_tile)
    for start in range(first_tile, last, tile_rows):
        tile = start + tl.arange(0, tile_rows)
        tl.store(tile_experts + tile, tl.where(tile < stop_tile, run, -1), tile < last)
    if count == 0:
        return
    place = first_tile * tile_rows
    for start in range(0, pairs, _PAIRS_AT_ONCE):
        pair = start + tl.arange(0, _PAIRS_AT_ONCE)
        own = (_run_of(pair, ids, pairs, first, top_k, experts) == run).to(tl.int32)
        tl.store(order + place + tl.cumsum(own, 0) - 1, pair, own > 0)
        place += tl.sum(own)
    padding = place + tl.arange(0, tile_rows)
    tl.store(order + padding, -1, padding < stop_tile * tile_rows)


@kernel("pairs", "first", "tiles")
def multiply_experts(
    ids: Rows,
    pairs: tl.tensor,
    first: tl.tensor,
    top_k: tl.constexpr,
    experts: tl.constexpr,
    order: tl.tensor,
    tile_experts: tl.tensor,
    out: Rows,
    x: Inputs,
    stack: tl.tensor,
    codes: KernelCodes,
    bias: tl.tensor,
    tiles: tl.tensor,
    pairs_per_row: tl.constexpr,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    depth: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
) -> None:
    """The matrices are `stack` if they are floats, and otherwise `codes`."""
    tile, first_output = own_tile(tiles, outputs, tile_outputs)
    output = first_output + tl.arange(0, tile_outputs)
    if order is None:
        expert = _run_of(tile, ids, pairs, first, top_k, experts)
        pair = tl.where(tl.arange(0, tile_rows) == 0, tile, -1)
    else:
        expert = tl.load(tile_experts + tile)
        pair = tl.load(order + tile * tile_rows + tl.arange(0, tile_rows))
    if expert < 0:
        return
    mask = (pair >= 0)[:, None] & (output < outputs)[None, :]
    if expert == experts:
        tl.store(cells(out, pair, output), 0.0, mask)
        return
    row, live = pair // pairs_per_row, pair >= 0
    if stack is not None:
        x_rows = x.rows.data + row.to(tl.int64) * x.rows.stride
        sums = multiply_tile(x_rows, live, stack, expert, output, outputs, inputs, tile_inputs)
    else:
        sums = multiply_units(x, row, live, codes, expert, output, 1, depth)
    if bias is not None:
        sums += load_wide(bias + expert * outputs + output, output < outputs)[None, :]
    tl.store(cells(out, pair, output), sums, mask)
