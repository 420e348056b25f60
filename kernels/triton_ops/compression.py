"""Stores cache entries, and pools runs of tokens into them."""

import torch
import triton.language as tl
from torch import Tensor

from splitserve.kernels.ops import Batch, Entries, Pages
from splitserve.kernels.triton_ops.entries import (
    Source,
    locate_entries,
    sequence_of,
    source_arguments,
    step_arguments,
)
from splitserve.kernels.triton_ops.language import (
    INFINITY,
    Rows,
    ceil_div,
    cells,
    kernel,
    load_wide,
    power_of_two,
    rows_of,
)
from splitserve.kernels.triton_ops.launcher import Launcher
from splitserve.kernels.triton_ops.pages import KernelPages, kernel_pages, peaks_of, store_rows
from splitserve.kernels.triton_ops.tuning import RowTile

_POOLED_VALUES = 4096  # by one program


class CompressionOps(Launcher):
    def append_entries(self, x: Tensor, pages: Pages, batch: Batch) -> None:
        _, _, planes, _, width = pages.data.shape
        tile = RowTile.whole(width)
        self._launch(
            store_entries,
            (ceil_div(len(x), tile.rows), planes),
            x=rows_of(x),
            pages=kernel_pages(pages, self._gpu),
            positions=batch.positions,
            slots=batch.slots,
            rows=len(x),
            tokens_per_entry=pages.tokens_per_entry,
            block_tokens=pages.block_tokens,
            tile_rows=tile.rows,
            tile_columns=tile.columns,
            warps=tile.warps,
        )

    def compress(self, pages: Pages, batch: Batch, bias: Tensor, width: int) -> Tensor:
        out = self.empty(len(batch.positions), width, torch.float32)
        tokens = power_of_two(bias.numel() // width)
        columns = min(power_of_two(width), max(1, _POOLED_VALUES // tokens))
        self._launch(
            pool_runs,
            (len(out), ceil_div(width, columns)),
            *source_arguments(Entries(pages, batch), self._gpu),
            *step_arguments(batch),
            out=out,
            bias=bias,
            run=len(bias),
            width=width,
            tile_tokens=tokens,
            tile_columns=columns,
        )
        return out


@kernel("positions", "slots", "rows")
def store_entries(
    x: Rows,
    pages: KernelPages,
    positions: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    tokens_per_entry: tl.constexpr,
    block_tokens: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    row, plane = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows), tl.program_id(1)
    column, token = tl.arange(0, tile_columns), tl.load(slots + row, row < rows, other=-1)
    ends_run = (tl.load(positions + row, row < rows, other=0) + 1) % tokens_per_entry == 0
    slot = token // block_tokens * pages.block_size + token % block_tokens // tokens_per_entry
    slot = tl.where(ends_run & (token >= 0), slot, -1)
    mask = (slot >= 0)[:, None] & (column < pages.width)[None, :]
    values = load_wide(cells(x, row, plane * pages.width + column), mask)
    store_rows(pages, slot, 0, plane, column, mask, values, peaks_of(values))


@kernel("block_table", "table_starts", "positions", "row_starts", "sequences")
def pool_runs(
    pages: KernelPages,
    source: Source,
    block_table: tl.tensor,
    table_starts: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    sequences: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    run: tl.constexpr,
    width: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    span: tl.constexpr = pages.width // width * run
    row, column = tl.program_id(0), tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)
    stop, pooled = tl.load(positions + row) + 1, tl.zeros([tile_columns], tl.float32)
    if (stop % run == 0) & (row < tl.load(row_starts + sequences)):
        at = tl.arange(0, tile_tokens)
        live = (at < span) & (stop - span + at >= 0)
        blocks = block_table + tl.load(table_starts + sequence_of(row, row_starts, sequences))
        starts, _ = locate_entries(pages, source, blocks, stop - span + at, live)
        own = (at // run * width)[:, None] + column[None, :]
        mask = live[:, None] & (column < width)[None, :]
        gates = load_wide(starts[:, None] + pages.plane_stride + own, mask)
        gates += load_wide(bias + (at % run * pages.width)[:, None] + own, mask)
        gates = tl.where(live[:, None], gates, -INFINITY)
        weights = tl.exp(gates - tl.max(gates, 0)[None, :])
        pooled = tl.sum(weights * load_wide(starts[:, None] + own, mask), 0) / tl.sum(weights, 0)
    tl.store(out + row.to(tl.int64) * width + column, pooled, column < width)
