"""Attention over entries that each row has a list of.

A program takes some heads of one row through its lists in order, so a result depends on no other
row, in either mode.
"""

from collections.abc import Sequence
from typing import NamedTuple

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
    cells,
    device_function,
    dot,
    finite_rows,
    kernel,
    load_wide,
    nan_unless,
    rows_of,
)
from splitserve.kernels.triton_ops.launcher import Launcher
from splitserve.kernels.triton_ops.pages import KernelPages
from splitserve.kernels.triton_ops.softmax import NO_PEAK
from splitserve.kernels.triton_ops.tuning import dot_size


class SparseAttentionOps(Launcher):
    def sparse_attention(
        self,
        queries: Tensor,
        sources: Sequence[Entries],
        scale: float,
        value_width: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        data, gpu, (first, *others) = sources[0].pages.data, self._gpu, sources
        width, itemsizes = data.shape[4], (queries.itemsize, data.itemsize)
        tile = gpu.wide_attention_tile(width, itemsizes) or gpu.tiles.sparse
        heads, value_width = queries.shape[1] // width, value_width or width
        out = self.empty(len(queries), heads * value_width)
        lists = [(*source_arguments(one, gpu), rows_of(one.chosen)) for one in sources]
        self._launch(
            attend_entries,
            (len(queries), ceil_div(heads, tile.m)),
            *lists[0],
            *(lists[1] if others else [None] * len(lists[0])),
            *step_arguments(first.batch),
            out=out,
            queries=rows_of(queries),
            sinks=sinks,
            scale=float(scale),
            heads=heads,
            value_width=value_width,
            padded_front=dot_size(value_width),
            padded_back=dot_size(width - value_width),
            tile_queries=tile.m,
            tile_keys=tile.n,
            warps=tile.warps,
            stages=tile.stages,
        )
        return out


class _Row(NamedTuple):
    index: tl.tensor
    position: tl.tensor
    sequence: tl.tensor
    front: tl.tensor  # of its queries: [heads, the columns that values have too]
    back: tl.tensor  # the rest
    scale: tl.tensor


@device_function
def _add_entries(
    pages: KernelPages,
    source: Source,
    block_table: tl.tensor,
    table_starts: tl.tensor,
    chosen: Rows,
    row: _Row,
    peak: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    value_width: tl.constexpr,
    tile_keys: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """To a running softmax. With 8-bit pages, the sums are `pages.largest` times too large."""
    dtype: tl.constexpr = row.front.dtype
    back_width: tl.constexpr = pages.width - value_width
    first, count = visible(source, row.position)
    blocks = block_table + tl.load(table_starts + row.sequence)
    for start in range(0, count, tile_keys):
        at = start + tl.arange(0, tile_keys)
        live, entry = at < count, first + at
        if chosen is not None:
            entry = tl.load(chosen.data + row.index * chosen.stride + at, live, other=0)
        rows, scale_offsets = locate_entries(pages, source, blocks, entry, live)
        values = load_columns(rows, live, value_width, row.front.shape[1], dtype)
        scores = dot(row.front, tl.trans(values), None)
        if back_width:
            back = load_columns(rows + value_width, live, back_width, row.back.shape[1], dtype)
            scores = dot(row.back, tl.trans(back), scores)
        if pages.scales is not None:
            scales = load_wide(pages.scales + scale_offsets, live)[None, :]
            scores *= scales
        scores = tl.where(live[None, :], scores * row.scale, -INFINITY)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        if pages.scales is not None:  # times `largest`, or the weights would underflow in float16
            weights *= scales * pages.largest
        sums = dot(weights.to(dtype), values, sums * decay[:, None])
    return peak, total, sums


@kernel(
    "block_table",
    "table_starts",
    "other_block_table",
    "other_table_starts",
    "positions",
    "row_starts",
    "sequences",
)
def attend_entries(
    pages: KernelPages,
    source: Source,
    block_table: tl.tensor,
    table_starts: tl.tensor,
    chosen: Rows,
    other_pages: KernelPages,
    other_source: Source,
    other_block_table: tl.tensor,
    other_table_starts: tl.tensor,
    other_chosen: Rows,
    positions: tl.tensor,
    row_starts: tl.tensor,
    sequences: tl.tensor,
    out: tl.tensor,
    queries: Rows,
    sinks: tl.tensor,
    scale: tl.tensor,
    heads: tl.constexpr,
    value_width: tl.constexpr,
    padded_front: tl.constexpr,
    padded_back: tl.constexpr,
    tile_queries: tl.constexpr,
    tile_keys: tl.constexpr,
) -> None:
    dtype: tl.constexpr = queries.data.dtype.element_ty
    index, head = tl.program_id(0), tl.program_id(1) * tile_queries + tl.arange(0, tile_queries)
    if index >= tl.load(row_starts + sequences):
        return
    starts = queries.data + index.to(tl.int64) * queries.stride + head * pages.width
    row = _Row(
        index.to(tl.int64),
        tl.load(positions + index),
        sequence_of(index, row_starts, sequences),
        load_columns(starts, head < heads, value_width, padded_front, dtype),
        load_columns(
            starts + value_width, head < heads, pages.width - value_width, padded_back, dtype
        ),
        scale,
    )
    peak, total = tl.full([tile_queries], NO_PEAK, tl.float32), tl.zeros([tile_queries], tl.float32)
    if sinks is not None:
        peak, total = tl.maximum(peak, load_wide(sinks + head, head < heads)), total + 1
    sums = tl.zeros([tile_queries, padded_front], tl.float32)
    peak, total, sums = _add_entries(
        pages,
        source,
        block_table,
        table_starts,
        chosen,
        row,
        peak,
        total,
        sums,
        value_width,
        tile_keys,
    )
    if other_pages is not None:
        peak, total, sums = _add_entries(
            other_pages,
            other_source,
            other_block_table,
            other_table_starts,
            other_chosen,
            row,
            peak,
            total,
            sums,
            value_width,
            tile_keys,
        )
    total = nan_unless(finite_rows(sums), total * pages.largest)
    column = tl.arange(0, padded_front)
    mask = (head < heads)[:, None] & (column < value_width)[None, :]
    targets = cells(Rows(out, value_width), row.index * heads + head, column)
    tl.store(targets, sums / total[:, None], mask)
