"""Gives a step's long chunks to a library, and leaves the other sequences to our own kernel."""

from dataclasses import dataclass, replace
from functools import partial

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.ops import planned
from splitserve.kernels.triton_ops.language import (
    Rows,
    ceil_div,
    cells,
    device_function,
    finite_rows,
    kernel,
    nan_unless,
    power_of_two,
)
from splitserve.kernels.triton_ops.libraries import AttentionLibrary, Varlen
from splitserve.kernels.triton_ops.paged_attention import AttentionCall, PagedAttention
from splitserve.kernels.triton_ops.pages import KernelPages, decode, kernel_pages, locate_slots
from splitserve.kernels.triton_ops.selection import Selection, select

MOST_CHUNKS = 4  # a library's grid grows with the segments, used or not
# A library may load a whole tile past the last key, and multiply those values by 0.
_ZEROED_TOKENS = tl.constexpr(256)
_TILE_ELEMENTS = 4096


@dataclass(frozen=True, slots=True)
class _Segments:
    """Before each chunk is a segment with no keys, for the rows between. So no query is moved."""

    selection: Selection
    query_starts: Tensor
    key_starts: Tensor


class UnpagedAttention(PagedAttention):
    def attend_with(
        self, library: AttentionLibrary, fewest_rows: int, call: AttentionCall
    ) -> Tensor:
        """The library takes chunks of `fewest_rows` or more. The pages have two planes."""
        shape, dtype = call.shape, self.activation_dtype
        token_bytes = shape.kv_heads * (shape.width + shape.value_width) * dtype.itemsize
        make = partial(_segments, call, token_bytes, fewest_rows)
        segments = planned(call.subset.batch.plans, (shape, fewest_rows), make)
        varlen = Varlen(
            torch.unflatten(call.queries.to(dtype).contiguous(), 1, (shape.heads, -1)),
            *self._unpage(call, segments.selection),
            segments.query_starts,
            segments.key_starts,
            call.scale,
            shape.window,
        )
        out = library.attend(varlen).flatten(1).contiguous()
        return self.attend_paged(replace(call, subset=segments.selection.others), out)

    def _unpage(self, call: AttentionCall, selection: Selection) -> tuple[Tensor, Tensor]:
        shape, room, columns = call.shape, len(selection.slots), power_of_two(call.shape.width)
        keys, values = (
            self._workspace(room, shape.kv_heads, width, dtype=self.activation_dtype)
            for width in (shape.width, shape.value_width)
        )
        tile_tokens = _TILE_ELEMENTS // columns
        self._launch(
            unpage_rows,
            (min(ceil_div(room, tile_tokens), 2 * self._gpu.processors), shape.kv_heads),
            keys,
            values,
            kernel_pages(call.pages, self._gpu),
            selection.slots,
            used=selection.key_starts[-1:],
            room=room,
            value_width=shape.value_width,
            tile_tokens=tile_tokens,
            tile_columns=columns,
        )
        return keys, values


def _segments(call: AttentionCall, token_bytes: int, fewest_rows: int) -> _Segments:
    selection = select(call, token_bytes, MOST_CHUNKS, lambda rows, _: rows >= fewest_rows)
    taken, row_starts = selection.taken, call.subset.batch.row_starts
    wanted = torch.arange(1, MOST_CHUNKS + 1, device=taken.device)
    chunks = torch.searchsorted(taken.cumsum(0), wanted)[:, None]
    edges = (chunks + torch.arange(2, device=taken.device)) * (chunks < len(taken))

    def starts(of_sequences: Tensor) -> Tensor:
        # An unused segment is empty, and lies where the last one ended.
        ends = of_sequences.index_select(0, edges.flatten()).cummax(0).values
        return functional.pad(ends, (1, 0))

    return _Segments(selection, starts(row_starts), starts(selection.key_starts))


@device_function
def _read_plane(
    pages: KernelPages, slot: tl.tensor, plane: tl.constexpr, column: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    rows, scale_offsets = locate_slots(pages, slot, tl.program_id(1), plane)
    mask = (slot >= 0)[:, None] & (column < width)[None, :]
    tile = decode(tl.load(rows[:, None] + column[None, :], mask, other=0.0), tl.float32)
    if pages.scales is not None:
        tile *= tl.load(pages.scales + scale_offsets, slot >= 0, other=0.0)[:, None]
    return tile


@kernel("used", "room")
def unpage_rows(
    keys: tl.tensor,
    values: tl.tensor,
    pages: KernelPages,
    slots: tl.tensor,
    used: tl.tensor,
    room: tl.tensor,
    value_width: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    stop, column = tl.minimum(tl.load(used) + _ZEROED_TOKENS, room), tl.arange(0, tile_columns)
    for start in range(tl.program_id(0) * tile_tokens, stop, tl.num_programs(0) * tile_tokens):
        token = start + tl.arange(0, tile_tokens)
        slot = tl.load(slots + token, token < stop, other=-1)
        key = _read_plane(pages, slot, 0, column, pages.width)
        value = _read_plane(pages, slot, 1, column, value_width)
        value = value.to(values.dtype.element_ty)
        # A library hides a score, but multiplies a hidden value by 0. So the key takes the fault,
        # which then spoils only the rows that may see it.
        sound = finite_rows(value)[:, None]
        key, value = nan_unless(sound, key), tl.where(sound, value, tl.zeros_like(value))
        row, live = token * tl.num_programs(1) + tl.program_id(1), (token < stop)[:, None]
        in_key, in_value = (column < pages.width)[None, :], (column < value_width)[None, :]
        tl.store(cells(Rows(keys, pages.width), row, column), key, live & in_key)
        tl.store(cells(Rows(values, value_width), row, column), value, live & in_value)
