"""Products with quantised matrices.

The weights are the left operand of each `dot`. Tensor cores take that one from registers, where it
is decoded, and let the other have few columns.
"""

from typing import NamedTuple, Self

import torch
import triton.language as tl
from torch import Tensor

from splitserve.kernels.ops import PackedWeight
from splitserve.kernels.triton_ops.codes import (
    UNIT,
    CodeOps,
    KernelCodes,
    load_levels,
    load_product,
    load_weights,
)
from splitserve.kernels.triton_ops.language import (
    INFINITY,
    Rows,
    ceil_div,
    cells,
    device_function,
    dot,
    kernel,
    load_wide,
    rows_of,
)
from splitserve.kernels.triton_ops.matmul import MatmulOps, own_tile
from splitserve.kernels.triton_ops.pages import peaks_of
from splitserve.kernels.triton_ops.tuning import FEW_ROWS, Tile

_LARGEST_E4M3 = tl.constexpr(448.0)
_STAGED_ROWS = 16
_MOST_FACTORS = 12  # in a unit, for which the usual tiles have shared memory


class Inputs(NamedTuple):
    """Activations in the order of a matrix's columns. Those in fp8 have a scale for each unit."""

    rows: Rows
    scales: Rows
    width: tl.constexpr

    @classmethod
    def of(cls, values: Tensor, scales: Tensor | None = None) -> Self:
        return cls._make([rows_of(values), rows_of(scales), tl.constexpr(values.shape[1])])


class QuantisedMatmulOps(CodeOps, MatmulOps):
    def linear(self, x: Tensor, weight: PackedWeight, wide: bool = False) -> Tensor:
        if weight.quantised is None:
            return super().linear(x, weight, wide)
        rows, outputs, codes = len(x), weight.outputs, self._kernel_codes(weight)
        out = self.empty(rows, outputs, torch.float32 if wide else None)
        tile, folds = self._quantised_tile(rows, x, codes), 1
        if not self.is_invariant:
            tile, folds = self._gpu.folded(tile, rows, outputs, codes.units.value)
        self._launch(
            multiply_codes,
            (ceil_div(rows, tile.m) * ceil_div(outputs, tile.n),),
            out=rows_of(out),
            x=self._inputs(x, rows, codes, weight.quantised.sources),
            codes=codes,
            bias=weight.bias,
            rows=rows,
            tile_rows=tile.m,
            tile_outputs=tile.n,
            folds=folds,
            depth=tile.stages,
            warps=tile.warps,
            registers=tile.registers,
        )
        return out

    def _quantised_tile(self, rows: int, x: Tensor, codes: KernelCodes) -> Tile:
        factors = sum(factor.per_unit.value for factor in codes.scales + (codes.offsets or ()))
        return self._gpu.quantised_tile(rows, wide=x.itemsize > 2 or factors > _MOST_FACTORS)

    def _inputs(
        self,
        x: Tensor,
        tokens: int,
        codes: KernelCodes,
        sources: Tensor | None,
        matrices: Tensor | None = None,
    ) -> Inputs:
        """With `matrices`, each of those gets a row, in the order of its own `sources`."""
        # A few rows wait only for the weights, and rounding them would cost a launch.
        to_fp8 = (
            codes.data.dtype == torch.float8_e4m3fn
            and codes.scales_whole_units.value
            and x.itemsize == 2
            and (tokens > FEW_ROWS or self.is_invariant)
        )
        if sources is None and not to_fp8:
            return Inputs.of(x)
        rows, units = len(x if matrices is None else matrices), codes.units.value
        values = self.empty(rows, units * UNIT.value, torch.float8_e4m3fn if to_fp8 else x.dtype)
        scales = self.empty(rows, units, torch.float32) if to_fp8 else None
        staged = Inputs.of(values, scales)
        self._launch(
            stage_inputs,
            (ceil_div(rows, _STAGED_ROWS), units),
            out=staged,
            x=rows_of(x),
            sources=sources,
            matrices=matrices,
            rows=rows,
            copies=rows // max(len(x), 1),
            inputs=x.shape[1],
            tile_rows=_STAGED_ROWS,
        )
        return staged


@kernel("rows")
def stage_inputs(
    out: Inputs,
    x: Rows,
    sources: tl.tensor,
    matrices: tl.tensor,
    rows: tl.tensor,
    copies: tl.constexpr,
    inputs: tl.constexpr,
    tile_rows: tl.constexpr,
) -> None:
    row, unit = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows), tl.program_id(1)
    live, column = row < rows, unit * UNIT + tl.arange(0, UNIT)
    source = column[None, :]
    if matrices is not None:
        sources += tl.load(matrices + row, live, other=0)[:, None] * out.width
    if sources is not None:
        source = tl.load(sources + source)
    x_rows = x.data + (row // copies).to(tl.int64) * x.stride
    values = load_wide(x_rows[:, None] + source, live[:, None] & (source >= 0) & (source < inputs))
    if out.scales is not None:
        # A unit that is not finite gets zeros under an infinite scale, which multiply to NaN.
        scales = tl.div_rn(peaks_of(values), _LARGEST_E4M3)
        tl.store(out.scales.data + row * out.scales.stride + unit, scales, live)
        levels = tl.clamp(tl.div_rn(values, scales[:, None]), -_LARGEST_E4M3, _LARGEST_E4M3)
        values = tl.where(((scales > 0) & (scales < INFINITY))[:, None], levels, 0.0)
    tl.store(cells(out.rows, row, column), values, live[:, None])


@device_function
def multiply_units(
    x: Inputs,
    row: tl.tensor,
    live: tl.tensor,
    codes: KernelCodes,
    matrix: tl.tensor,
    output: tl.tensor,
    folds: tl.constexpr,
    depth: tl.constexpr,
) -> tl.tensor:
    """[rows, outputs], each one running sum over its units, in order.

    With `folds`, `row` and `output` repeat that many times, and each repeat takes its own units.
    One `dot` multiplies every repeat by every other, and only the pairs that match are kept.
    """
    height: tl.constexpr = output.shape[0] // folds
    width: tl.constexpr = row.shape[0] // folds
    output_fold = tl.arange(0, folds * height) // height
    row_fold = tl.arange(0, folds * width) // width
    output %= codes.outputs
    column = row_fold[None, :] * UNIT + tl.arange(0, UNIT)[:, None]
    x_cells = x.rows.data + row.to(tl.int64)[None, :] * x.rows.stride + column
    sums = tl.zeros([folds * height, folds * width], tl.float32)
    # Given on the loop, the stages also prefetch the scales, which no `dot` reads.
    for first in tl.range(0, codes.units, folds, num_stages=depth):
        unit, mask = first + output_fold, live[None, :]
        if x.width % UNIT:
            mask &= column < x.width - first * UNIT
        values = tl.load(x_cells + first * UNIT, mask, other=0.0)
        if codes.scales_whole_units:
            levels = load_levels(codes, matrix, unit, output, values.dtype)
            part = dot(levels, values, tl.zeros_like(sums))
            if x.scales is not None:
                scales = x.scales.data + row * x.scales.stride + row_fold
                # Twice, for the reason that `_load_factor` gives.
                twice = tl.broadcast_to(scales[None, :] + first, [2, row.shape[0]])
                gains = tl.load(twice, live[None, :], other=0.0)[:, None, :]
                halves = tl.broadcast_to(gains, [2, output.shape[0] // 2, row.shape[0]])
                part *= tl.reshape(halves, part.shape)
            sums = tl.fma(part, load_product(codes, codes.scales, matrix, unit, output, 1), sums)
        else:
            sums = dot(load_weights(codes, matrix, unit, output).to(values.dtype), values, sums)
    if folds > 1:
        kept = tl.where(output_fold[:, None] == row_fold[None, :], sums, 0.0)
        sums = tl.sum(tl.sum(tl.reshape(kept, [folds, height, folds, width]), 2), 0)
    return tl.trans(sums)


@kernel("rows")
def multiply_codes(
    out: Rows,
    x: Inputs,
    codes: KernelCodes,
    bias: tl.tensor,
    rows: tl.tensor,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    folds: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    row_tile, first_output = own_tile(tl.cdiv(rows, tile_rows), codes.outputs, tile_outputs)
    row = row_tile * tile_rows + tl.arange(0, folds * tile_rows) % tile_rows
    output = first_output + tl.arange(0, folds * tile_outputs) % tile_outputs
    sums = multiply_units(x, row, row < rows, codes, 0, output, folds, depth)
    row = row_tile * tile_rows + tl.arange(0, tile_rows)
    output = first_output + tl.arange(0, tile_outputs)
    if bias is not None:
        sums += load_wide(bias + output, output < codes.outputs)[None, :]
    mask = (row < rows)[:, None] & (output < codes.outputs)[None, :]
    tl.store(cells(out, row, output), sums, mask)
