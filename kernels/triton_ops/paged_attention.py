"""Our own causal attention over pages.

A tile holds the queries of one sequence that share a KV head, from as many rows as fit, so keys are
read once for the whole group. Sequences of a few rows get a launch with small tiles, and the others
one with large tiles. Each launch follows a work list, and then merges the tiles that were split.
"""

import math
from dataclasses import asdict, dataclass
from functools import partial
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from splitserve.kernels.ops import PLAIN_ATTENTION, AttentionOptions, Batch, Pages, planned
from splitserve.kernels.triton_ops.language import (
    Rows,
    ceil_div,
    cells,
    device_function,
    kernel,
    power_of_two,
    rows_of,
)
from splitserve.kernels.triton_ops.launcher import Launcher
from splitserve.kernels.triton_ops.pages import KernelPages, kernel_pages
from splitserve.kernels.triton_ops.softmax import (
    NO_PEAK,
    Geometry,
    Queries,
    attend_range,
    fold,
    no_result,
)
from splitserve.kernels.triton_ops.tuning import Tile, dot_size
from splitserve.kernels.triton_ops.work_list import (
    FIXED_SPLITS,
    ITEM_FIELDS,
    Division,
    WorkList,
    fixed_start,
    list_work,
)

# For each processor, which has room for fewer programs with large tiles.
_SMALL_PROGRAMS, _LARGE_PROGRAMS = 4, 2
_LOG2_E = tl.constexpr(math.log2(math.e))
_MERGED_AT_ONCE = 64  # queries times splits


@dataclass(frozen=True, slots=True)
class AttentionShape:
    """What a layer asks of attention in every step."""

    heads: int
    kv_heads: int
    width: int
    value_width: int
    planes: int
    block_size: int
    page_dtype: torch.dtype
    window: int | None

    @staticmethod
    def of(
        queries: Tensor,
        pages: Pages,
        value_width: int | None = None,
        window: int | None = None,
    ) -> "AttentionShape":
        _, kv_heads, planes, block_size, width = pages.data.shape
        sizes = queries.shape[1] // width, kv_heads, width, value_width or width, planes, block_size
        return AttentionShape(*sizes, pages.data.dtype, window)

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads


@dataclass(frozen=True, slots=True)
class Subset:
    """Some of a batch's sequences. The batch's plans are for this subset alone."""

    batch: Batch
    members: Tensor | None = None  # [sequences] int32, 0 or 1; None for all
    all_long: bool = False  # then the launch for sequences of a few rows is left out


@dataclass(frozen=True, slots=True)
class AttentionCall:
    """One layer's attention in one step, for the sequences of the subset."""

    queries: Tensor
    pages: Pages
    subset: Subset
    shape: AttentionShape
    scale: float
    options: AttentionOptions = PLAIN_ATTENTION


class Partials(NamedTuple):
    peaks: tl.tensor  # [items, kv_heads, tile_queries]
    totals: tl.tensor
    sums: tl.tensor  # [items, kv_heads, tile_queries, value_width]


class PagedAttention(Launcher):
    def attend_paged(self, call: AttentionCall, out: Tensor | None = None) -> Tensor:
        """Writes the subset's rows of `out`, and no others."""
        subset, shape, rows = call.subset, call.shape, len(call.queries)
        batch, pages = subset.batch, kernel_pages(call.pages, self._gpu)
        out = self.empty(rows, shape.heads * shape.value_width) if out is None else out
        options, cap = call.options, call.options.score_cap
        rules = options.chunked, options.first_position, call.scale / cap if cap else 0
        for tile, division in self._launches(subset, shape, rows):
            tiles, split_items = division.room(rows, len(batch.table_starts))
            if not tiles:
                continue
            work = planned(
                batch.plans, division, partial(self._list, subset, division, tiles, split_items)
            )
            room = split_items, shape.kv_heads, tile.m
            partials = Partials(
                peaks=self._workspace(*room),
                totals=self._workspace(*room),
                sums=self._workspace(*room, shape.value_width),
            )
            one_row = division.most_rows == 1 or shape.group % tile.m == 0
            geometry = shape.value_width, shape.planes - 1, division.window, *rules
            self._launch(
                attend,
                (len(work.items) * shape.kv_heads,),
                out=out,
                queries=rows_of(call.queries),
                pages=pages,
                partials=partials,
                items=work.items,
                positions=batch.positions,
                row_starts=batch.row_starts,
                table_starts=batch.table_starts,
                block_table=batch.block_table,
                horizons=batch.horizons,
                sinks=options.sinks,
                scale=(cap or call.scale) * _LOG2_E.value,
                shape=Geometry._make(map(tl.constexpr, (*geometry, tile.n, one_row))),
                kv_heads=shape.kv_heads,
                group=shape.group,
                fixed_splits=self.is_invariant,
                tile_queries=tile.m,
                front_columns=dot_size(shape.value_width),
                back_columns=dot_size(shape.width - shape.value_width),
                warps=tile.warps,
                stages=tile.stages,
            )
            self._merge(out, partials, work, division, call, pages)
        return out

    def _launches(
        self, subset: Subset, shape: AttentionShape, rows: int
    ) -> list[tuple[Tile, Division]]:
        batch, group = subset.batch, shape.group
        large, small = self._gpu.attention_tiles(
            (shape.width, shape.value_width),
            shape.planes,
            group,
            (self.activation_dtype.itemsize, shape.page_dtype.itemsize),
            self.is_invariant,
            batch.decode_only,
        )
        few = 1 if batch.decode_only else 0 if subset.all_long else max(large.m // 2 // group, 1)
        kinds = [(small, 1, few, _SMALL_PROGRAMS)]
        if not batch.decode_only:
            kinds.append((large, few + 1, rows, _LARGE_PROGRAMS))
        divide = partial(
            Division,
            group=group,
            window=shape.window or 0,
            fixed_splits=self.is_invariant,
            longest=len(batch.block_table) * shape.block_size,
        )
        per_head = self._gpu.processors / shape.kv_heads
        return [
            (tile, divide(low, high, tile_queries=tile.m, wanted_items=math.ceil(each * per_head)))
            for tile, low, high, each in kinds
        ]

    def _list(self, subset: Subset, division: Division, tiles: int, split_items: int) -> WorkList:
        batch, fields = subset.batch, (tiles + split_items) * ITEM_FIELDS.value
        both = self._workspace(fields + min(tiles, split_items // 2), dtype=torch.int32).fill_(-1)
        work = WorkList(both[:fields].view(-1, ITEM_FIELDS.value), both[fields:])
        sequences = len(batch.table_starts)
        self._launch(
            list_work,
            (sequences,),
            *work,
            members=subset.members,
            positions=batch.positions,
            row_starts=batch.row_starts,
            sequences=sequences,
            shortest_split=division.shortest_split,
            most_splits=division.most_splits,
            **asdict(division),
        )
        return work

    def _merge(
        self,
        out: Tensor,
        partials: Partials,
        work: WorkList,
        division: Division,
        call: AttentionCall,
        pages: KernelPages,
    ) -> None:
        _, kv_heads, tile_queries, width = partials.sums.shape
        queries = min(tile_queries, division.most_rows * division.group)
        at_once, columns = max(tile_queries // 8, 4), min(power_of_two(width), 128)
        self._launch(
            merge_splits,
            (len(work.merges) * kv_heads, ceil_div(queries, at_once), ceil_div(width, columns)),
            out,
            partials,
            *work,
            row_starts=call.subset.batch.row_starts,
            sinks=call.options.sinks,
            kv_heads=kv_heads,
            group=division.group,
            width=width,
            largest=pages.largest.value,
            item_queries=tile_queries,
            queries_at_once=at_once,
            splits_at_once=1 if self.is_invariant else _MERGED_AT_ONCE // at_once,
            tile_columns=columns,
        )


@device_function
def _normalised(
    peak: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    sinks: tl.tensor,
    head: tl.tensor,
    largest: tl.constexpr,
) -> tl.tensor:
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head) * _LOG2_E - peak)
    return sums * (1 / (total * largest))[:, None]


@device_function
def _place_queries(
    index: tl.tensor, first_row: tl.tensor, rows: tl.tensor, kv_head: tl.tensor, group: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The rows and heads of a sequence's queries, and which exist. The rest repeat the last."""
    last = tl.minimum(index, rows * group - 1)
    return (first_row + last // group).to(tl.int64), kv_head * group + last % group, last == index


@device_function
def _window_start(position: tl.tensor, shape: Geometry) -> tl.tensor:
    reach = position % shape.window if shape.chunked else shape.window - 1
    return tl.maximum(position - reach, 0)


@kernel("positions", "row_starts", "table_starts", "block_table", "horizons")
def attend(
    out: tl.tensor,
    queries: Rows,
    pages: KernelPages,
    partials: Partials,
    items: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    table_starts: tl.tensor,
    block_table: tl.tensor,
    horizons: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    shape: Geometry,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    fixed_splits: tl.constexpr,
    tile_queries: tl.constexpr,
    front_columns: tl.constexpr,
    back_columns: tl.constexpr,
) -> None:
    kv_head, item = tl.program_id(0) % kv_heads, items + tl.program_id(0) // kv_heads * ITEM_FIELDS
    sequence = tl.load(item)
    if sequence < 0:
        return
    first, split, splits = tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)
    first_row = tl.load(row_starts + sequence)
    rows = tl.load(row_starts + sequence + 1) - first_row
    index = first + tl.arange(0, tile_queries)
    row, head, live = _place_queries(index, first_row, rows, kv_head, group)
    first_position = tl.load(positions + first_row)
    newest = first_position + tl.minimum(index // group, rows - 1)
    stop = first_position + tl.minimum((first + tile_queries - 1) // group + 1, rows)
    start, oldest = stop * 0, newest * 0
    if shape.window:
        start = _window_start(first_position + first // group, shape)
        oldest = _window_start(newest, shape)
    if shape.first_seen:
        start, oldest = tl.maximum(start, shape.first_seen), tl.maximum(oldest, shape.first_seen)
    if horizons is not None:
        newest = tl.load(horizons + row)
        stop = tl.max(newest) + 1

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
        reached = tl.sum((fixed_start(tl.arange(0, FIXED_SPLITS)) < stop).to(tl.int32))
        peak, total, sums = no_result(tile_queries, front_columns)
        for part in range(split, reached, splits):
            low = tl.maximum(start, fixed_start(part))
            high = tl.minimum(stop, fixed_start(part + 1))
            if low < high:
                next_peak, next_total, next_sums = attend_range(own, pages, shape, low, high)
                peak, total, sums = fold(peak, total, sums, next_peak, next_total, next_sums)
    else:
        origin = start // shape.tile_keys * shape.tile_keys
        length = tl.cdiv(stop - origin, splits * shape.tile_keys) * shape.tile_keys
        start = tl.maximum(start, origin + split * length)
        stop = tl.minimum(stop, origin + (split + 1) * length)
        peak, total, sums = attend_range(own, pages, shape, start, stop)

    mask = live[:, None] & in_value
    if splits > 1:
        at = tl.program_id(0) * tile_queries + tl.arange(0, tile_queries)
        tl.store(partials.peaks + at, peak, live)
        tl.store(partials.totals + at, total, live)
        tl.store(cells(Rows(partials.sums, shape.value_width), at, column), sums, mask)
        return
    targets = cells(Rows(out, shape.value_width), row * kv_heads * group + head, column)
    tl.store(targets, _normalised(peak, total, sums, sinks, head, pages.largest), mask)


@kernel("merges", "row_starts")
def merge_splits(
    out: tl.tensor,
    partials: Partials,
    items: tl.tensor,
    merges: tl.tensor,
    row_starts: tl.tensor,
    sinks: tl.tensor,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    width: tl.constexpr,
    largest: tl.constexpr,
    item_queries: tl.constexpr,
    queries_at_once: tl.constexpr,
    splits_at_once: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    """Splits that are taken one at a time are joined in order, with no other rounding."""
    kv_head, first_item = (
        tl.program_id(0) % kv_heads,
        tl.load(merges + tl.program_id(0) // kv_heads),
    )
    if first_item < 0:
        return
    item = items + first_item * ITEM_FIELDS
    sequence, first, splits = tl.load(item), tl.load(item + 1), tl.load(item + 3)
    first_row = tl.load(row_starts + sequence)
    rows = tl.load(row_starts + sequence + 1) - first_row
    query = tl.program_id(1) * queries_at_once + tl.arange(0, queries_at_once)
    row, head, live = _place_queries(first + query, first_row, rows, kv_head, group)
    column = tl.program_id(2) * tile_columns + tl.arange(0, tile_columns)
    in_width = (column < width)[None, :]

    peak, total, sums = no_result(queries_at_once, tile_columns)
    for start in range(0, splits, splits_at_once):
        split = start + tl.arange(0, splits_at_once)[None, :]
        at = ((first_item + split) * kv_heads + kv_head) * item_queries + query[:, None]
        written = live[:, None] & (split < splits)  # [queries, splits]
        peaks = tl.load(partials.peaks + at, written, other=NO_PEAK)
        totals = tl.load(partials.totals + at, written, other=0.0)
        sources = partials.sums + at[:, :, None] * width + column[None, None, :]
        parts = tl.load(sources, written[:, :, None] & in_width[:, None, :], other=0.0)
        next_peak = tl.max(peaks, axis=1)
        weights = tl.exp2(peaks - next_peak[:, None])
        next_total = tl.sum(totals * weights, axis=1)
        next_sums = tl.sum(parts * weights[:, :, None], axis=1)
        peak, total, sums = fold(peak, total, sums, next_peak, next_total, next_sums)
    targets = cells(Rows(out, width), row * kv_heads * group + head, column)
    tl.store(
        targets, _normalised(peak, total, sums, sinks, head, largest), live[:, None] & in_width
    )
