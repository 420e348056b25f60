"""How kernels find and load the entries that a row reads, in a cache that may be compressed."""

from typing import NamedTuple

import triton.language as tl

from splitserve.kernels.ops import Batch, Entries
from splitserve.kernels.triton_ops.language import device_function
from splitserve.kernels.triton_ops.pages import KernelPages, decode, kernel_pages, locate_rows
from splitserve.kernels.triton_ops.tuning import GpuSpec


class Source(NamedTuple):
    """`Entries`, as a kernel takes them beside their pages and their block table."""

    tokens_per_entry: tl.constexpr
    block_tokens: tl.constexpr
    first: tl.constexpr
    window: tl.constexpr  # 0 for none
    most_chosen: tl.constexpr


def source_arguments(entries: Entries, gpu: GpuSpec) -> tuple[object, ...]:
    """The pages, the `Source`, the block table and its starts."""
    pages, batch, chosen = entries.pages, entries.batch, entries.chosen
    constants = [pages.tokens_per_entry, pages.block_tokens, entries.first, entries.window or 0]
    constants.append(0 if chosen is None else chosen.shape[1])
    source = Source._make(map(tl.constexpr, constants))
    return kernel_pages(pages, gpu), source, batch.block_table, batch.table_starts


def step_arguments(batch: Batch) -> tuple[object, ...]:
    return batch.positions, batch.row_starts, len(batch.table_starts)


@device_function
def sequence_of(row: tl.tensor, row_starts: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    """Of a row that is not padding."""
    low, high = row * 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        is_before = tl.load(row_starts + middle) <= row
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle)
    return low


@device_function
def visible(source: Source, position: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first entry that a row may read, and how many it reads."""
    stop = (position + 1) // source.tokens_per_entry
    first = tl.maximum(stop - source.window if source.window else stop * 0, source.first)
    count = tl.maximum(stop - first, 0)
    if source.most_chosen:
        count = tl.minimum(count, source.most_chosen)
    return first, count


@device_function
def locate_entries(
    pages: KernelPages, source: Source, blocks: tl.tensor, entry: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """As `locate_rows`, in the first plane. `blocks` points at the sequence's own."""
    last = ((entry + 1) * source.tokens_per_entry - 1).to(tl.uint32)
    block = tl.load(blocks + last // source.block_tokens, live, other=0)
    row = last % source.block_tokens // source.tokens_per_entry
    return locate_rows(pages, block, row.to(tl.int32), 0, 0)


@device_function
def load_columns(
    rows: tl.tensor, live: tl.tensor, width: tl.constexpr, padded: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """[rows, padded], from a pointer to each row, and without any scales."""
    column = tl.arange(0, padded)[None, :]
    tile = tl.load(rows[:, None] + column, live[:, None] & (column < width), other=0.0)
    return decode(tile, dtype)
