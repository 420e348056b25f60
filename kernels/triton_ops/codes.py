"""Stores quantised matrices, and decodes their weights in registers.

Columns come in units of 128. Codes are [units, outputs, a unit's codes], so a tile is one run of
memory. Those of 8 bits are plain bytes. Others are a plane of their low 4 bits, then one of any
further bits. A plane's columns go across its 32-bit words before they go up their bits, which
gives a thread whole words of what tensor cores want it to hold.

A factor is [groups, outputs].
"""

import math
from functools import cached_property
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.ops import PackedStack, PackedWeight
from splitserve.kernels.packing import empty_codes, parts_to_store
from splitserve.kernels.quantised import BITS, Factor, Quantised
from splitserve.kernels.triton_ops.language import (
    Rows,
    ceil_div,
    cells,
    device_function,
    kernel,
    rows_of,
)
from splitserve.kernels.triton_ops.pages import decode
from splitserve.kernels.triton_ops.pointwise import PointwiseOps

UNIT = tl.constexpr(128)
_EMBEDDED_ROWS = 8
# Numbers, because Triton 3.6 cannot take the length of a tuple that has a string in it.
_FLOAT32, _BFLOAT16, _FLOAT16, _E4M3, _E8M0, _INT8 = map(tl.constexpr, range(6))
_FORMATS = {
    torch.float32: _FLOAT32,
    torch.bfloat16: _BFLOAT16,
    torch.float16: _FLOAT16,
    torch.float8_e4m3fn: _E4M3,
    torch.float8_e8m0fnu: _E8M0,
    torch.int8: _INT8,
}


class KernelFactor(NamedTuple):
    """It is read as 32-bit words, since Triton does not prefetch anything narrower."""

    words: tl.tensor
    format: tl.constexpr
    per_word: tl.constexpr
    groups: tl.constexpr
    size: tl.constexpr
    per_unit: tl.constexpr  # equal runs, of which none crosses a group's edge


class KernelCodes(NamedTuple):
    """A stack, as a kernel takes it. Fp8 is uint8 on a card that lacks the type."""

    data: tl.tensor
    # 0 to 31. Triton decodes weights in the registers that tensor cores read only if they are made
    # from loads and constants alone. An `arange` would send them all through shared memory.
    shifts: tl.tensor
    scales: tuple[KernelFactor, ...]
    offsets: tuple[KernelFactor, ...] | None
    encoding: tl.constexpr
    bits: tl.constexpr
    zero: tl.constexpr
    units: tl.constexpr
    outputs: tl.constexpr
    scales_whole_units: tl.constexpr  # then a unit's sum can be scaled, instead of its weights


class CodeOps(PointwiseOps):
    def empty_quantised(self, count: int, outputs: int, like: Quantised) -> PackedStack:
        def room(rows: Tensor) -> Tensor:
            shape = count, rows.shape[1], (outputs + -outputs % 4) * rows.itemsize
            return torch.zeros(shape, dtype=torch.uint8, device=self.device).view(rows.dtype)

        units, bits = ceil_div(like.codes.shape[1], UNIT.value), BITS[like.encoding]
        data = self._workspace(count, units, outputs, UNIT.value * bits // 32, dtype=torch.int32)
        codes = empty_codes(like, count, units * UNIT.value, room, self.device)
        data = data.view(torch.uint8) if bits == 8 else data
        return PackedStack(data, count, outputs, like.inputs, codes)

    def pack_rows(self, stack: PackedStack, index: int, rows: Tensor, part: Quantised) -> None:
        rows, units = rows.to(self.device), _units(part.codes.to(self.device), BITS[part.encoding])
        for target, values in parts_to_store(stack, index, part, units):
            target.narrow(0, 0, values.shape[1]).index_copy_(1, rows, values.transpose(0, 1))

    def embed(self, ids: Tensor, table: PackedWeight, first: int = 0, scale: float = 1.0) -> Tensor:
        if table.quantised is None:
            return super().embed(ids, table, first, scale)
        out, codes = (
            self.empty(len(ids), table.inputs, torch.float32),
            self._kernel_codes(table),
        )
        self._launch(
            decode_rows,
            (ceil_div(len(ids), _EMBEDDED_ROWS), codes.units.value),
            out=rows_of(out),
            codes=codes,
            sources=table.quantised.sources,
            ids=ids,
            first=first,
            scale=float(scale),
            rows=len(ids),
            inputs=table.inputs,
            tile_rows=_EMBEDDED_ROWS,
        )
        return out

    def _kernel_codes(self, packed: PackedWeight | PackedStack) -> KernelCodes:
        codes, data = packed.quantised, packed.data
        assert codes is not None

        def words(factor: Factor) -> KernelFactor:
            values, size = factor
            groups = values.shape[1]
            per_unit = 1 if groups == 1 else UNIT.value // math.gcd(size, UNIT.value)
            sizes = _FORMATS[values.dtype].value, 4 // values.itemsize, groups, size, per_unit
            return KernelFactor._make([values.view(torch.int32), *map(tl.constexpr, sizes)])

        scales, offsets = tuple(map(words, codes.scales)), tuple(map(words, codes.offsets))
        if codes.encoding == "fp8" and self._gpu.converts_e4m3:
            data = data.view(torch.float8_e4m3fn)
        whole_units = not offsets and all(scale.per_unit.value == 1 for scale in scales)
        code = codes.encoding, BITS[codes.encoding], codes.zero
        constants = *code, codes.columns // UNIT.value, packed.outputs, whole_units
        return KernelCodes._make(
            [data, self._shifts, scales, offsets or None, *map(tl.constexpr, constants)]
        )

    @cached_property
    def _shifts(self) -> Tensor:
        return torch.arange(32, dtype=torch.int32, device=self.device)


def _units(codes: Tensor, bits: int) -> Tensor:
    """[rows, units, a unit's bytes or words]"""
    padded = functional.pad(codes, (0, -codes.shape[1] % UNIT.value))
    units = torch.unflatten(padded, 1, (-1, UNIT.value))
    if bits == 8:
        return units

    def plane(fields: Tensor, width: int) -> Tensor:
        shifts = torch.arange(0, 32, width, dtype=torch.int32, device=codes.device).unsqueeze(1)
        shifted = torch.unflatten(fields.int(), 2, (len(shifts), -1)) << shifts
        return shifted.sum(dim=2, dtype=torch.int32)

    if bits == 4:
        return plane(units, 4)
    return torch.cat([plane(units & 15, 4), plane(units >> 4, bits - 4)], dim=2)


@device_function
def _plane(codes: KernelCodes, starts: tl.tensor, width: tl.constexpr) -> tl.tensor:
    words = tl.load(starts[:, None] + tl.arange(0, UNIT * width // 32)[None, :])
    shifts = tl.load(codes.shifts + tl.arange(0, 32 // width) * width)
    fields = words[:, None, :] >> shifts[None, :, None] & (2**width - 1)
    return tl.reshape(fields, [starts.shape[0], UNIT])


@device_function
def load_levels(
    codes: KernelCodes, matrix: tl.tensor, unit: tl.tensor, output: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """[outputs, UNIT], each output in its own unit. A 16-bit float holds every level exactly."""
    place = (tl.cast(matrix, tl.int64) * codes.units + unit) * codes.outputs + output
    if codes.bits == 8:
        code = tl.load(codes.data + place[:, None] * UNIT + tl.arange(0, UNIT)[None, :])
    else:
        starts = codes.data + place * (UNIT * codes.bits // 32)
        code = _plane(codes, starts, 4)
        if codes.bits > 4:
            code |= _plane(codes, starts + UNIT // 8, codes.bits - 4) << 4
    if codes.encoding == "fp8":
        # The conversion from float16 to bfloat16, which Triton would use, is a slow instruction.
        levels = decode(code, tl.float32 if dtype == tl.bfloat16 else dtype)
    elif codes.encoding == "fp4":
        # Moved into float32's fields, the exponent is 126 short, subnormals included.
        levels = (code << 28 >> 6 & ~0x7E000000).to(tl.float32, bitcast=True) * 2.0**126
    else:
        # As the mantissa of 2 ** 23, which is quicker than a conversion.
        biased = (code.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
        levels = biased - (2.0**23 + codes.zero)
    return levels.to(dtype)


@device_function
def _load_factor(
    codes: KernelCodes,
    factor: KernelFactor,
    matrix: tl.tensor,
    unit: tl.tensor,
    output: tl.tensor,
    columns: tl.constexpr,
) -> tl.tensor:
    stride: tl.constexpr = (codes.outputs + 3) // 4 * 4 // factor.per_word
    words = factor.words + tl.cast(matrix, tl.int64) * (factor.groups * stride)
    words += (output // factor.per_word)[:, None]
    # Triton 3.6 repeats a load of fewer values than threads in every thread that uses them.
    runs: tl.constexpr = max(factor.per_unit, min(columns, 2))
    if factor.groups > 1:
        run = unit[:, None] * runs + tl.arange(0, runs)[None, :]
        words += run // (factor.size * runs // UNIT) * stride
    bits = tl.load(tl.broadcast_to(words, [output.shape[0], runs]))
    if factor.per_word > 1:
        bits >>= tl.load(codes.shifts + output % factor.per_word * (32 // factor.per_word))[:, None]
    if factor.format == _FLOAT32:
        values = bits.to(tl.float32, bitcast=True)
    elif factor.format == _BFLOAT16:
        values = (bits << 16).to(tl.float32, bitcast=True)
    elif factor.format == _FLOAT16:
        values = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif factor.format == _E4M3:
        values = decode(bits.to(tl.uint8), tl.float32)
    elif factor.format == _E8M0:
        values = tl.maximum((bits & 255) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        values = (bits << 24 >> 24).to(tl.float32)
    spread = tl.broadcast_to(values[:, :, None], [output.shape[0], runs, columns // runs])
    return tl.reshape(spread, [output.shape[0], columns])


@device_function
def load_product(
    codes: KernelCodes,
    factors: tl.tuple,
    matrix: tl.tensor,
    unit: tl.tensor,
    output: tl.tensor,
    columns: tl.constexpr,
) -> tl.tensor:
    """[outputs, columns]: a whole unit, or one column if they are all the same."""
    product = _load_factor(codes, factors[0], matrix, unit, output, columns)
    if len(factors) > 1:
        product *= _load_factor(codes, factors[1], matrix, unit, output, columns)
    return product


@device_function
def load_weights(
    codes: KernelCodes, matrix: tl.tensor, unit: tl.tensor, output: tl.tensor
) -> tl.tensor:
    levels = load_levels(codes, matrix, unit, output, tl.float32)
    scales = load_product(codes, codes.scales, matrix, unit, output, UNIT)
    if codes.offsets is None:
        weights = levels * scales
    else:
        offsets = load_product(codes, codes.offsets, matrix, unit, output, UNIT)
        weights = tl.fma(levels, scales, -offsets)
    return weights


@kernel("ids", "first", "rows")
def decode_rows(
    out: Rows,
    codes: KernelCodes,
    sources: tl.tensor,
    ids: tl.tensor,
    first: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    inputs: tl.constexpr,
    tile_rows: tl.constexpr,
) -> None:
    row, unit = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows), tl.program_id(1)
    index = tl.load(ids + row, row < rows, other=0) - first
    held = (index >= 0) & (index < codes.outputs)
    weights = load_weights(codes, 0, tl.zeros_like(row) + unit, tl.where(held, index, 0))
    column = unit * UNIT + tl.arange(0, UNIT)
    if sources is not None:
        column = tl.load(sources + column)
    mask = (row < rows)[:, None] & ((column >= 0) & (column < inputs))[None, :]
    tl.store(cells(out, row, column), tl.where(held[:, None], weights * scale, 0.0), mask)
