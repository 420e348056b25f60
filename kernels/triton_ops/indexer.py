"""Scores each row's entries, and picks the best by radix selection.

A score's place in the order is kept as an integer, its rank. The ranks of a long context are large,
so a step's rows take turns at one workspace.
"""

import torch
import triton.language as tl
from torch import Tensor

from splitserve.kernels.ops import Entries
from splitserve.kernels.triton_ops.entries import (
    Source,
    load_columns,
    locate_entries,
    sequence_of,
    source_arguments,
    step_arguments,
    visible,
)
from splitserve.kernels.triton_ops.language import (
    INFINITY,
    Rows,
    ceil_div,
    device_function,
    dot,
    kernel,
    load_wide,
    rows_of,
)
from splitserve.kernels.triton_ops.launcher import Launcher
from splitserve.kernels.triton_ops.pages import KernelPages
from splitserve.kernels.triton_ops.tuning import dot_size

_WORKSPACE_RANKS = 1 << 26
_PROGRAMS_PER_PROCESSOR = 4
_RANKS_AT_ONCE = tl.constexpr(2048)


class IndexerOps(Launcher):
    def select_entries(
        self, queries: Tensor, weights: Tensor, keys: Entries, top_k: int, most: int
    ) -> Tensor:
        (rows, heads), data, gpu = weights.shape, keys.pages.data, self._gpu
        wide = gpu.wide_attention_tile(data.shape[4], (queries.itemsize, data.itemsize))
        tile = wide or gpu.tiles.indexer
        out, at_once = self.empty(rows, top_k, torch.int32), max(1, _WORKSPACE_RANKS // (most + 1))
        ranks = rows_of(self._workspace(min(rows, at_once), most + 1, dtype=torch.int32))
        pages, source, *tables = source_arguments(keys, gpu)
        for first in range(0, rows, at_once):
            count, shared = min(at_once, rows - first), (*step_arguments(keys.batch), ranks, first)
            splits = ceil_div(_PROGRAMS_PER_PROCESSOR * gpu.processors, count)
            self._launch(
                rank_entries,
                (count, min(splits, ceil_div(most, tile.n))),
                *(pages, source, *tables, *shared, top_k),
                queries=rows_of(queries),
                weights=rows_of(weights),
                heads=heads,
                padded_width=dot_size(data.shape[4]),
                tile_queries=min(tile.m, dot_size(heads)),
                tile_keys=tile.n,
                warps=tile.warps,
                stages=tile.stages,
            )
            self._launch(pick_entries, (count,), source, *shared, top_k, out, warps=8)
        return out


@kernel("block_table", "table_starts", "positions", "row_starts", "sequences", "first_row")
def rank_entries(
    pages: KernelPages,
    source: Source,
    block_table: tl.tensor,
    table_starts: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    sequences: tl.tensor,
    ranks: Rows,
    first_row: tl.tensor,
    top_k: tl.constexpr,
    queries: Rows,
    weights: Rows,
    heads: tl.constexpr,
    padded_width: tl.constexpr,
    tile_queries: tl.constexpr,
    tile_keys: tl.constexpr,
) -> None:
    dtype: tl.constexpr = queries.data.dtype.element_ty
    row = first_row + tl.program_id(0)
    first, count = visible(source, tl.load(positions + row))
    if (count <= top_k) | (row >= tl.load(row_starts + sequences)):
        return
    blocks = block_table + tl.load(table_starts + sequence_of(row, row_starts, sequences))
    own_queries = queries.data + row.to(tl.int64) * queries.stride
    own_weights = weights.data + row.to(tl.int64) * weights.stride
    own_ranks = ranks.data + tl.program_id(0).to(tl.int64) * ranks.stride
    for start in range(tl.program_id(1) * tile_keys, count, tl.num_programs(1) * tile_keys):
        at = start + tl.arange(0, tile_keys)
        rows, scale_offsets = locate_entries(pages, source, blocks, first + at, at < count)
        keys = tl.trans(load_columns(rows, at < count, pages.width, padded_width, dtype))
        scores = tl.zeros([tile_keys], tl.float32)
        for first_head in tl.static_range(0, heads, tile_queries):
            head = first_head + tl.arange(0, tile_queries)
            starts = own_queries + head * pages.width
            some = load_columns(starts, head < heads, pages.width, padded_width, dtype)
            products, weight = dot(some, keys, None), load_wide(own_weights + head, head < heads)
            scores += tl.sum(tl.where(products < 0, 0.0, products) * weight[:, None], 0)
        if pages.scales is not None:  # no scale is negative, so it can wait until here
            scores *= load_wide(pages.scales + scale_offsets, at < count)
        scores = tl.where(scores == 0, 0.0, tl.where(scores > -INFINITY, scores, -INFINITY))
        bits = scores.to(tl.int32, bitcast=True)
        tl.store(own_ranks + at, bits ^ (bits >> 31 | -(2**31)), at < count)


@device_function
def _load_ranks(ranks: tl.tensor, at: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Beyond the count they are 0, which is below any score's."""
    return tl.load(ranks + at, at < count, other=0).to(tl.uint32, bitcast=True)


@device_function
def _lowest_winner(
    ranks: tl.tensor, count: tl.tensor, top_k: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The `top_k`-th highest rank, a byte at a time, and how many that tie with it are wanted."""
    found, wanted, digit = tl.zeros([], tl.uint32), tl.full([], top_k, tl.int32), tl.arange(0, 256)
    for shift in tl.static_range(24, -8, -8):
        tally = tl.zeros([256], tl.int32)
        for start in range(0, count, _RANKS_AT_ONCE):
            leading = _load_ranks(ranks, start + tl.arange(0, _RANKS_AT_ONCE), count) >> shift
            # Those that have lost count under digit 0, where a surplus changes nothing.
            digits = tl.where(leading >> 8 == found, leading & 255, 0)
            tally += tl.histogram(digits.to(tl.int32), 256)
        from_here_up = tl.sum(tally) - tl.cumsum(tally, 0) + tally
        best = tl.max(tl.where(from_here_up >= wanted, digit, 0))
        wanted -= tl.sum(tl.where(digit > best, tally, 0))
        found = found << 8 | best.to(tl.uint32)
    return found, wanted


@kernel("positions", "row_starts", "sequences", "first_row")
def pick_entries(
    source: Source,
    positions: tl.tensor,
    row_starts: tl.tensor,
    sequences: tl.tensor,
    ranks: Rows,
    first_row: tl.tensor,
    top_k: tl.constexpr,
    out: tl.tensor,
) -> None:
    row, lane = first_row + tl.program_id(0), tl.arange(0, _RANKS_AT_ONCE)
    first, count = visible(source, tl.load(positions + row))
    out += row.to(tl.int64) * top_k
    if (count <= top_k) | (row >= tl.load(row_starts + sequences)):
        for start in range(0, top_k, _RANKS_AT_ONCE):
            at = start + lane
            tl.store(out + at, tl.where(at < count, first + at, -1), at < top_k)
    else:
        own = ranks.data + tl.program_id(0).to(tl.int64) * ranks.stride
        lowest, ties = _lowest_winner(own, count, top_k)
        taken = count * 0
        for start in range(0, count, _RANKS_AT_ONCE):
            rank = _load_ranks(own, start + lane, count)
            tied = (rank == lowest).to(tl.int32)
            wins = (rank > lowest) | ((tied > 0) & (tl.cumsum(tied, 0) <= ties))
            tl.store(out + taken + tl.cumsum(wins.to(tl.int32), 0) - 1, first + start + lane, wins)
            taken, ties = taken + tl.sum(wins.to(tl.int32)), ties - tl.sum(tied)
