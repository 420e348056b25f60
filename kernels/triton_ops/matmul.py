"""Products with one matrix, or with one for each head."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.ops import PackedStack, PackedWeight
from splitserve.kernels.triton_ops.language import (
    Rows,
    ceil_div,
    cells,
    device_function,
    dot,
    kernel,
    load_wide,
    rows_of,
)
from splitserve.kernels.triton_ops.launcher import Launcher
from splitserve.kernels.triton_ops.tuning import Tile

_BAND = tl.constexpr(8)


class MatmulOps(Launcher):
    def pack(
        self, weight: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> PackedWeight:
        stack = self.empty_stack(1, len(weight), weight.shape[1], dtype := dtype or weight.dtype)
        self.pack_into(stack, 0, weight)
        if bias is not None:
            bias = bias.to(self.device, dtype if self._uses_cublas else torch.float32)
        return stack.only(bias)

    def empty_stack(self, count: int, outputs: int, inputs: int, dtype: torch.dtype) -> PackedStack:
        data = self._workspace(count, outputs, inputs, dtype=dtype)
        return PackedStack(data, count, outputs, inputs)

    def pack_into(self, stack: PackedStack, index: int, weight: Tensor) -> None:
        stack.check(weight)
        stack.data[index].copy_(weight)

    def linear(self, x: Tensor, weight: PackedWeight, wide: bool = False) -> Tensor:
        dtype, matrix = torch.float32 if wide else self.activation_dtype, weight.data
        if self._uses_cublas and matrix.dtype in (dtype, torch.float32):
            return functional.linear(x.to(matrix.dtype), matrix, weight.bias).to(dtype)
        if self._uses_cublas and wide and matrix.dtype == x.dtype:
            out = torch.mm(x, matrix.T, out_dtype=dtype)
            return out if weight.bias is None else out.add_(weight.bias)
        return self._multiply(x, matrix[None], weight.bias, dtype)

    def head_linear(self, x: Tensor, stack: PackedStack) -> Tensor:
        return self._multiply(x, stack.data, None, self.activation_dtype)

    @property
    def _uses_cublas(self) -> bool:
        """It picks a kernel, and so an order of addition, by the number of rows."""
        return self.device.type == "cuda" and not self.is_invariant

    def _multiply(
        self, x: Tensor, stack: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        rows, (heads, outputs, inputs) = len(x), stack.shape
        out = self.empty(rows, heads * outputs, dtype)
        tile = self._gpu.matmul_tile(rows, needs_float32(x, stack), self.is_invariant)
        self._launch(
            multiply_heads,
            (ceil_div(rows, tile.m) * ceil_div(outputs, tile.n), heads),
            out=rows_of(out),
            x=rows_of(x),
            stack=stack,
            bias=bias,
            rows=rows,
            head_stride=x.shape[1] // heads,
            outputs=outputs,
            inputs=inputs,
            **tile_arguments(tile),
        )
        return out


def needs_float32(x: Tensor, stack: Tensor) -> bool:
    return stack.dtype != x.dtype or x.dtype == torch.float32


def tile_arguments(tile: Tile) -> dict[str, Any]:
    sizes = {"tile_rows": tile.m, "tile_outputs": tile.n, "tile_inputs": tile.k}
    return sizes | {"warps": tile.warps, "stages": tile.stages, "registers": tile.registers}


@device_function
def own_tile(
    row_tiles: tl.tensor, outputs: tl.constexpr, tile_outputs: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A row tile's index, and a first output. Programs go down a band of row tiles before they
    move across, so that those running together share their operands in the L2 cache."""
    per_band: tl.constexpr = _BAND * ((outputs + tile_outputs - 1) // tile_outputs)
    top, within = tl.program_id(0) // per_band * _BAND, tl.program_id(0) % per_band
    height = tl.minimum(row_tiles - top, _BAND)
    return top + within % height, within // height * tile_outputs


@device_function
def multiply_tile(
    x_rows: tl.tensor,
    live: tl.tensor,
    stack: tl.tensor,
    matrix: tl.tensor,
    output: tl.tensor,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    tile_inputs: tl.constexpr,
) -> tl.tensor:
    """From a pointer to each row. Every output is one running sum over its inputs, in order."""
    column = tl.arange(0, tile_inputs)
    place = matrix.to(tl.int64) * outputs + output % outputs
    weight_rows = stack + place * inputs
    x_cells, weight_cells = (
        x_rows[:, None] + column[None, :],
        weight_rows[None, :] + column[:, None],
    )
    sums = tl.zeros([x_rows.shape[0], output.shape[0]], tl.float32)
    for start in range(0, inputs, tile_inputs):
        if inputs % tile_inputs:
            exists = column < inputs - start
            x = tl.load(x_cells + start, live[:, None] & exists[None, :], other=0.0)
            weights = tl.load(weight_cells + start, exists[:, None], other=0.0)
        else:
            x = tl.load(x_cells + start, live[:, None], other=0.0)
            weights = tl.load(weight_cells + start)
        sums = dot(x, weights, sums)
    return sums


@kernel("rows")
def multiply_heads(
    out: Rows,
    x: Rows,
    stack: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    head_stride: tl.constexpr,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
) -> None:
    row_tile, first_output = own_tile(tl.cdiv(rows, tile_rows), outputs, tile_outputs)
    output = first_output + tl.arange(0, tile_outputs)
    row, head = row_tile * tile_rows + tl.arange(0, tile_rows), tl.program_id(1)
    x_rows = x.data + row.to(tl.int64) * x.stride + head * head_stride
    sums = multiply_tile(x_rows, row < rows, stack, head, output, outputs, inputs, tile_inputs)
    if bias is not None:
        sums += load_wide(bias + output, output < outputs)[None, :]
    mask = (row < rows)[:, None] & (output < outputs)[None, :]
    tl.store(cells(out, row, head * outputs + output), sums, mask)
