"""Finds, decodes, quantises and copies the rows of pages."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from splitserve.kernels.ops import Pages
from splitserve.kernels.triton_ops.language import (
    INFINITY,
    device_function,
    is_finite,
    kernel,
    nan_unless,
)
from splitserve.kernels.triton_ops.launcher import Launcher
from splitserve.kernels.triton_ops.tuning import GpuSpec, RowTile

_LARGEST = {torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0, torch.int8: 127.0}


class KernelPages(NamedTuple):
    """`Pages`, as a kernel takes them. Data of uint8 is e4m3, on a card that lacks that type."""

    data: tl.tensor
    block_stride: tl.tensor
    head_stride: tl.tensor
    plane_stride: tl.tensor
    scales: tl.tensor
    scale_block_stride: tl.tensor
    scale_head_stride: tl.tensor
    scale_plane_stride: tl.tensor
    block_size: tl.constexpr
    width: tl.constexpr
    largest: tl.constexpr


def kernel_pages(pages: Pages, gpu: GpuSpec) -> KernelPages:
    pages.check()
    data, scales = pages.data, pages.scales
    as_bytes = data.dtype == torch.float8_e4m3fn and not gpu.converts_e4m3
    return KernelPages._make(
        [
            data.view(torch.uint8) if as_bytes else data,
            *data.stride()[:3],
            scales,
            *((0, 0, 0) if scales is None else scales.stride()[:3]),
            *map(tl.constexpr, (*data.shape[3:], _LARGEST.get(data.dtype, 1.0))),
        ]
    )


class PageOps(Launcher):
    def copy_tokens(
        self, source: Pages, source_slots: Tensor, target: Pages, target_slots: Tensor
    ) -> None:
        source.check_copy(source_slots, target, target_slots)
        _, heads, planes, _, width = source.data.shape
        # A scale needs its whole row. Recurrent state has none, and is far too wide for one tile.
        tile = RowTile.split(width) if target.scales is None else RowTile.whole(width)
        self._launch(
            copy_rows,
            (*tile.grid(len(source_slots), width), heads * planes),
            kernel_pages(source, self._gpu),
            source_slots,
            kernel_pages(target, self._gpu),
            target_slots,
            tokens=len(source_slots),
            planes=planes,
            tile_rows=tile.rows,
            tile_columns=tile.columns,
            warps=tile.warps,
        )


@device_function
def locate_rows(
    pages: KernelPages, block: tl.tensor, token: tl.tensor, head: tl.tensor, plane: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to the rows, and the offsets of their scales."""
    block, head, plane = block.to(tl.int64), tl.cast(head, tl.int64), tl.cast(plane, tl.int64)
    page = pages.data + head * pages.head_stride + plane * pages.plane_stride
    scale = head * pages.scale_head_stride + plane * pages.scale_plane_stride
    return (
        page + (block * pages.block_stride + token * pages.width),
        scale + (block * pages.scale_block_stride + token),
    )


@device_function
def locate_slots(
    pages: KernelPages, slot: tl.tensor, head: tl.tensor, plane: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return locate_rows(pages, slot // pages.block_size, slot % pages.block_size, head, plane)


@device_function
def decode(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Without the scale. Every 8-bit value is exact in both 16-bit floats."""
    if stored.dtype == tl.uint8:
        # Moved into float32's fields, the exponent is 120 short, subnormals included.
        bits = stored.to(tl.int8, bitcast=True).to(tl.int32) << 20 & ~0x78000000
        stored = bits.to(tl.float32, bitcast=True) * 2.0**120
    return stored.to(dtype)


@device_function
def peaks_of(rows: tl.tensor) -> tl.tensor:
    """Each row's largest magnitude. A NaN counts as infinite."""
    return tl.max(tl.where(is_finite(rows), tl.abs(rows), INFINITY), axis=1)


@device_function
def store_rows(
    pages: KernelPages,
    slot: tl.tensor,
    head: tl.tensor,
    plane: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    values: tl.tensor,
    peaks: tl.tensor,
) -> None:
    """Stores some columns of float32 rows. `peaks` are those of the whole rows."""
    rows, scale_offsets = locate_slots(pages, slot, head, plane)
    if pages.scales is not None:
        scales = nan_unless(peaks < INFINITY, tl.div_rn(peaks, pages.largest))
        tl.store(pages.scales + scale_offsets, scales, slot >= 0)
        scaled = tl.where(scales[:, None] > 0, tl.div_rn(values, scales[:, None]), 0.0)
        scaled = tl.minimum(tl.maximum(scaled, -pages.largest), pages.largest)
        values = _encode(scaled, pages.data.dtype.element_ty)
    tl.store(rows[:, None] + column[None, :], values, mask & (slot >= 0)[:, None])


@device_function
def _encode(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds to nearest even, and to the same bytes on every card."""
    if dtype == tl.int8:
        shifter: tl.constexpr = 1.5 * 2**23  # adding it pushes the fraction out
        code = ((x + shifter) - shifter).to(tl.int8)
    else:
        mantissa: tl.constexpr = 2 if dtype == tl.float8e5 else 3
        bias: tl.constexpr = 15 if dtype == tl.float8e5 else 7
        dropped: tl.constexpr = 23 - mantissa
        size = tl.abs(x)
        bits = size.to(tl.int32, bitcast=True)
        bits += (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)
        normal = (bits >> dropped) - ((127 - bias) << mantissa)
        subnormal = (size + 2.0 ** (dropped + 1 - bias)).to(tl.int32, bitcast=True) & 0xFF
        sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
        code = (sign | tl.where(size < 2.0 ** (1 - bias), subnormal, normal)).to(tl.uint8)
    return code.to(dtype, bitcast=True)


@kernel("source_slots", "target_slots", "tokens", "planes")
def copy_rows(
    source: KernelPages,
    source_slots: tl.tensor,
    target: KernelPages,
    target_slots: tl.tensor,
    tokens: tl.tensor,
    planes: tl.tensor,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    token = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)
    column = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)
    head, plane = tl.program_id(2) // planes, tl.program_id(2) % planes
    origin = tl.load(source_slots + token, token < tokens, other=0)
    slot = tl.load(target_slots + token, token < tokens, other=-1)
    mask = (slot >= 0)[:, None] & (column < source.width)[None, :]
    rows, scale_offsets = locate_slots(source, origin, head, plane)
    stored = tl.load(rows[:, None] + column[None, :], mask, other=0.0)
    if source.scales is not None:
        scales = tl.load(source.scales + scale_offsets, slot >= 0, other=0.0)

    if source.data.dtype == target.data.dtype:
        rows, scale_offsets = locate_slots(target, slot, head, plane)
        tl.store(rows[:, None] + column[None, :], stored, mask)
        if source.scales is not None:
            tl.store(target.scales + scale_offsets, scales, slot >= 0)
    else:
        values = decode(stored, tl.float32)
        if source.scales is not None:
            values *= scales[:, None]
        store_rows(target, slot, head, plane, column, mask, values, peaks_of(values))
