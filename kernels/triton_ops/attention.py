"""Causal attention over pages: which program takes which queries and positions.

A tile holds the queries of one sequence that share a KV head, from as many rows as fit, so keys are
read once for the whole group. A sequence of one row has too few tiles to fill the card, so its
positions are split among programs, whose results are merged. A mixed step runs both ways, and each
kernel leaves the other's sequences alone.
"""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from splitserve.kernels.ops import Batch, Pages
from splitserve.kernels.triton_ops.language import (
    Rows,
    ceil_div,
    cells,
    device_function,
    kernel,
    locate_tile,
    power_of_two,
    ragged_tiles,
    rows_of,
)
from splitserve.kernels.triton_ops.launcher import Launcher
from splitserve.kernels.triton_ops.pages import PageTable, page_table
from splitserve.kernels.triton_ops.softmax import (
    NO_PEAK,
    Geometry,
    Queries,
    attend_range,
    fold,
    no_result,
)
from splitserve.kernels.triton_ops.tuning import dot_size

_PROGRAMS_PER_PROCESSOR = 4
# Even a full card has spare splits, so that one long sequence does not finish far behind the rest.
_FEWEST_SPLITS, _MOST_SPLITS = 4, 64
_SHORTEST_SPLIT, _LONG_SPLIT = tl.constexpr(128), tl.constexpr(4096)
# Batch-invariant splits lie at fixed positions. Each is a unit longer than the one before, so that
# a few serve both short and long contexts, and the last has no end.
_FIXED_SPLITS, _FIXED_UNIT = tl.constexpr(16), tl.constexpr(256)


class Partials(NamedTuple):
    peaks: tl.tensor  # [sequences, heads, splits]
    totals: tl.tensor
    sums: tl.tensor  # [sequences, heads, splits, value_width]
    used: tl.tensor  # [sequences], how many splits there are to merge


class AttentionOps(Launcher):
    def attention(
        self,
        queries: Tensor,
        pages: Pages,
        batch: Batch,
        scale: float,
        window: int | None,
        value_width: int | None = None,
        first_position: int = 0,
    ) -> Tensor:
        _, kv_heads, planes, _, width = pages.data.shape
        heads, value_width = queries.shape[1] // width, value_width or width
        rows, sequences, group = len(queries), len(batch.table_starts), heads // kv_heads
        out, table = self.empty(rows, heads * value_width), page_table(pages, self._gpu)
        if not rows or not sequences:
            return out

        itemsizes = out.itemsize, pages.data.itemsize
        prefill, decode = self._gpu.attention_tiles(width, group, itemsizes, self._deterministic)
        programs = sequences * kv_heads * ceil_div(group, decode.m)
        wanted = ceil_div(_PROGRAMS_PER_PROCESSOR * self._gpu.processors, programs)
        splits = min(max(wanted, _FEWEST_SPLITS), _MOST_SPLITS)
        if self._deterministic:
            splits = _FIXED_SPLITS.value if wanted > 1 else 1
        partials = Partials(
            peaks=self._workspace(sequences, heads, splits),
            totals=self._workspace(sequences, heads, splits),
            sums=self._workspace(sequences, heads, splits, value_width),
            used=self._workspace(sequences, dtype=torch.int32),
        )

        passes = [(True, decode, (programs, splits))]
        if not batch.decode_only:
            tiles = ragged_tiles(rows * group, sequences, prefill.m)
            passes.append((False, prefill, (kv_heads * tiles, 1)))
        for decoding, tile, grid in passes:
            one_row = decoding or group % tile.m == 0
            shape = value_width, planes - 1, window or 0, first_position, tile.n, one_row
            self._launch(
                attend,
                grid,
                out=out,
                queries=rows_of(queries),
                pages=table,
                partials=partials,
                positions=batch.positions,
                row_starts=batch.row_starts,
                table_starts=batch.table_starts,
                block_table=batch.block_table,
                sequences=sequences,
                wanted_splits=wanted,
                scale=scale * math.log2(math.e),
                shape=Geometry._make(map(tl.constexpr, shape)),
                kv_heads=kv_heads,
                group=group,
                decoding=decoding,
                fixed_splits=self._deterministic,
                tile_queries=tile.m,
                front_columns=dot_size(value_width),
                back_columns=dot_size(width - value_width),
                warps=tile.warps,
                stages=tile.stages,
            )
        self._merge(out, partials, batch, table)
        return out

    def _merge(self, out: Tensor, partials: Partials, batch: Batch, pages: PageTable) -> None:
        sequences, heads, splits, width = partials.sums.shape
        tile_splits = 8 if splits <= 8 or self._deterministic else _MOST_SPLITS
        tile_heads, tile_columns = _MOST_SPLITS // tile_splits, min(power_of_two(width), 128)
        self._launch(
            merge_splits,
            (sequences, ceil_div(heads, tile_heads), ceil_div(width, tile_columns)),
            out=out,
            partials=partials,
            row_starts=batch.row_starts,
            splits=splits,
            heads=heads,
            width=width,
            largest=pages.largest.value,
            in_order=self._deterministic,
            tile_heads=tile_heads,
            tile_splits=tile_splits,
            tile_columns=tile_columns,
        )


@device_function
def _fixed_start(split: tl.tensor) -> tl.tensor:
    return tl.where(split < _FIXED_SPLITS, split * (split + 1) // 2 * _FIXED_UNIT, 2**31 - 1)


@device_function
def _normalised(total: tl.tensor, sums: tl.tensor, largest: tl.constexpr) -> tl.tensor:
    return sums * (1 / (total * largest))[:, None]


@kernel("positions", "row_starts", "table_starts", "block_table", "sequences", "wanted_splits")
def attend(
    out: tl.tensor,
    queries: Rows,
    pages: PageTable,
    partials: Partials,
    positions: tl.tensor,
    row_starts: tl.tensor,
    table_starts: tl.tensor,
    block_table: tl.tensor,
    sequences: tl.tensor,
    wanted_splits: tl.tensor,
    scale: tl.tensor,
    shape: Geometry,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    decoding: tl.constexpr,
    fixed_splits: tl.constexpr,
    tile_queries: tl.constexpr,
    front_columns: tl.constexpr,
    back_columns: tl.constexpr,
) -> None:
    kv_head, tile = tl.program_id(0) % kv_heads, tl.program_id(0) // kv_heads
    split, splits = tl.program_id(1), tl.num_programs(1)
    if decoding:
        tiles: tl.constexpr = (group + tile_queries - 1) // tile_queries
        sequence, first = tile // tiles, tile % tiles * tile_queries
    else:
        # A sequence's later tiles have more to read, so they start first.
        tile = tl.num_programs(0) // kv_heads - 1 - tile
        sequence, first = locate_tile(tile, row_starts, sequences, group, tile_queries)
    first_row = tl.load(row_starts + sequence)
    rows = tl.load(row_starts + sequence + 1) - first_row
    if (first >= rows * group) | (rows > 1 if decoding else rows == 1):
        return

    index = first + tl.arange(0, tile_queries)
    live = index < rows * group
    index = tl.minimum(index, rows * group - 1)
    row, head = (first_row + index // group).to(tl.int64), kv_head * group + index % group
    first_position = tl.load(positions + first_row)
    newest = first_position + index // group
    stop = first_position + tl.minimum((first + tile_queries - 1) // group + 1, rows)
    start, oldest = stop * 0, newest * 0
    if shape.window:
        start = tl.maximum(first_position + first // group - shape.window + 1, 0)
        oldest = tl.maximum(newest - shape.window + 1, 0)
    if shape.first_seen:
        start, oldest = tl.maximum(start, shape.first_seen), tl.maximum(oldest, shape.first_seen)

    if fixed_splits:
        reached = tl.sum((_fixed_start(tl.arange(0, _FIXED_SPLITS)) < stop).to(tl.int32))
        used = tl.minimum(reached, splits)
    elif decoding:
        origin = start // shape.tile_keys * shape.tile_keys
        length = tl.minimum(tl.cdiv(stop - origin, wanted_splits), _LONG_SPLIT)
        length = tl.maximum(tl.maximum(length, _SHORTEST_SPLIT), tl.cdiv(stop - origin, splits))
        length = tl.cdiv(length, shape.tile_keys) * shape.tile_keys
        used = tl.cdiv(stop - origin, length)
        start = tl.maximum(start, origin + split * length)
        stop = tl.minimum(stop, origin + (split + 1) * length)
    if decoding:  # noqa: SIM102 (decided at compile time)
        if split >= used:
            return

    column, back_column = tl.arange(0, front_columns), tl.arange(0, back_columns)
    in_value = (column < shape.value_width)[None, :]
    heads = (queries.data + row * queries.stride + head * pages.width)[:, None]
    dtype: tl.constexpr = out.dtype.element_ty
    front = tl.load(heads + column[None, :], in_value, other=0.0).to(dtype)
    back_column = shape.value_width + back_column[None, :]
    back = tl.load(heads + back_column, back_column < pages.width, other=0.0).to(dtype)
    blocks = block_table + tl.load(table_starts + sequence)
    own = Queries(front, back, oldest, newest, blocks, kv_head, scale)
    if fixed_splits:
        # Alone, a program joins all the splits just as `merge_splits` would.
        peak, total, sums = no_result(tile_queries, front_columns)
        for part in range(split, reached, splits):
            low = tl.maximum(start, _fixed_start(part))
            high = tl.minimum(stop, _fixed_start(part + 1))
            if low < high:
                next_peak, next_total, next_sums = attend_range(own, pages, shape, low, high)
                peak, total, sums = fold(peak, total, sums, next_peak, next_total, next_sums)
    else:
        peak, total, sums = attend_range(own, pages, shape, start, stop)

    mask = live[:, None] & in_value
    if decoding:
        tl.store(partials.used + sequence, used)
        if used > 1:
            at = (sequence * kv_heads * group + head) * splits + split
            tl.store(partials.peaks + at, peak, live)
            tl.store(partials.totals + at, total, live)
            tl.store(cells(Rows(partials.sums, shape.value_width), at, column), sums, mask)
            return
    targets = cells(Rows(out, shape.value_width), row * kv_heads * group + head, column)
    tl.store(targets, _normalised(total, sums, pages.largest), mask)


@kernel("row_starts", "splits")
def merge_splits(
    out: tl.tensor,
    partials: Partials,
    row_starts: tl.tensor,
    splits: tl.tensor,
    heads: tl.constexpr,
    width: tl.constexpr,
    largest: tl.constexpr,
    in_order: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_splits: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    row, used = tl.load(row_starts + sequence), tl.load(partials.used + sequence)
    if (tl.load(row_starts + sequence + 1) != row + 1) | (used == 1):
        return
    head = tl.minimum(tl.program_id(1) * tile_heads + tl.arange(0, tile_heads), heads - 1)
    column = tl.program_id(2) * tile_columns + tl.arange(0, tile_columns)
    first, in_width = (sequence * heads + head).to(tl.int64) * splits, (column < width)[None, :]
    if in_order:
        peak, total, sums = no_result(tile_heads, tile_columns)
        for split in range(used):
            at = first + split
            part = tl.load(cells(Rows(partials.sums, width), at, column), in_width, other=0.0)
            peak, total, sums = fold(
                peak, total, sums, tl.load(partials.peaks + at), tl.load(partials.totals + at), part
            )
    else:
        split = tl.arange(0, tile_splits)[None, :]
        at, written = first[:, None] + split, split < used  # [heads, splits]
        peaks = tl.load(partials.peaks + at, written, other=NO_PEAK)
        totals = tl.load(partials.totals + at, written, other=0.0)
        sources = partials.sums + at[:, :, None] * width + column[None, None, :]
        parts = tl.load(sources, written[:, :, None] & in_width[:, None, :], other=0.0)
        weights = tl.exp2(peaks - tl.max(peaks, axis=1)[:, None])
        total, sums = tl.sum(totals * weights, axis=1), tl.sum(parts * weights[:, :, None], axis=1)
    targets = cells(Rows(out, width), row * heads + head, column)
    tl.store(targets, _normalised(total, sums, largest), in_width)
