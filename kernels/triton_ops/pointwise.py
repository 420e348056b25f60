"""The ops that compute each element on its own."""

from math import isinf

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.kernels.glu import GEGLU, Glu
from splitserve.kernels.ops import PackedWeight
from splitserve.kernels.triton_ops.language import (
    Rows,
    cells,
    device_function,
    kernel,
    load_wide,
    rows_of,
    sigmoid,
    tanh,
)
from splitserve.kernels.triton_ops.launcher import Launcher
from splitserve.kernels.triton_ops.tuning import RowTile


class PointwiseOps(Launcher):
    def embed(self, ids: Tensor, table: PackedWeight, first: int = 0, scale: float = 1.0) -> Tensor:
        out = self.empty(len(ids), table.inputs, torch.float32)
        rows = rows_of(table.data)
        return self._fill(gather_rows, out, rows, ids, first, table.outputs, float(scale))

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        out = self.empty(len(indices), x.shape[1], x.dtype)
        return self._fill(gather_rows, out, rows_of(x), indices, 0, len(x), 1.0)

    def concatenate(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, dim=1)

    def glu(self, x: Tensor, unit: Glu) -> Tensor:
        out, limit = self.empty(len(x), x.shape[1] // 2), None if isinf(unit.limit) else unit.limit
        return self._fill(gate_rows, out, rows_of(x), unit.slope, unit.cubic, limit, unit.offset)

    def relu_squared(self, x: Tensor) -> Tensor:
        return self._fill(square_positives, self.empty(*x.shape), rows_of(x))

    def gelu(self, x: Tensor, exact: bool = False) -> Tensor:
        form = (None, None) if exact else (GEGLU.slope, GEGLU.cubic)
        return self._fill(weigh_by_normal_share, self.empty(*x.shape), rows_of(x), *form)

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return self._fill(open_gates, self.empty(*x.shape), rows_of(x), rows_of(gates))

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        out = self.empty(len(logits), logits.shape[1], torch.float32)
        return self._fill(cap_rows, out, rows_of(logits), float(cap))

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._fill(add_rows, self.empty(*x.shape), rows_of(x), None, rows_of(y), 1)

    def combine(self, outputs: Tensor, weights: Tensor, shared: Tensor | None = None) -> Tensor:
        rows, top_k = weights.shape
        out = self.empty(rows, outputs.shape[1])
        return self._fill(add_rows, out, *map(rows_of, (outputs, weights, shared)), top_k)

    def _fill(self, function: triton.JITFunction, out: Tensor, *arguments: object) -> Tensor:
        rows, width = out.shape
        tile = RowTile.split(width)
        sizes = rows, width, tile.rows, tile.columns
        self._launch(function, tile.grid(rows, width), rows_of(out), *arguments, *sizes)
        return out


@device_function
def own_cells(
    rows: tl.tensor, width: tl.constexpr, tile_rows: tl.constexpr, tile_columns: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows and columns of a `RowTile.grid`, and which cells exist."""
    row = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)
    column = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)
    return row, column, (row < rows)[:, None] & (column < width)[None, :]


@kernel("indices", "first", "count", "rows")
def gather_rows(
    out: Rows,
    table: Rows,
    indices: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    row, column, mask = own_cells(rows, width, tile_rows, tile_columns)
    index = tl.load(indices + row, row < rows, other=0) - first
    held = (index >= 0) & (index < count)
    values = load_wide(cells(table, index, column), mask & held[:, None])
    tl.store(cells(out, row, column), values * scale, mask)


@kernel("rows")
def gate_rows(
    out: Rows,
    x: Rows,
    slope: tl.constexpr,
    cubic: tl.constexpr,
    limit: tl.constexpr,
    offset: tl.constexpr,
    rows: tl.tensor,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    row, column, mask = own_cells(rows, width, tile_rows, tile_columns)
    gates = load_wide(cells(x, row, column), mask)
    values = load_wide(cells(x, row, width + column), mask)
    if limit is not None:  # by comparisons, which keep a NaN
        gates = tl.where(gates > limit, limit, gates)
        values = tl.where(values > limit, limit, tl.where(values < -limit, -limit, values))
    gated = gates / (1 + tl.exp(-gates * (slope + cubic * gates * gates)))
    tl.store(cells(out, row, column), gated * (values + offset), mask)


@kernel("rows")
def square_positives(
    out: Rows,
    x: Rows,
    rows: tl.tensor,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    row, column, mask = own_cells(rows, width, tile_rows, tile_columns)
    values = load_wide(cells(x, row, column), mask)
    values = tl.where(values < 0, 0.0, values * values)
    tl.store(cells(out, row, column), values, mask)


@kernel("rows")
def weigh_by_normal_share(
    out: Rows,
    x: Rows,
    slope: tl.constexpr,
    cubic: tl.constexpr,
    rows: tl.tensor,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    row, column, mask = own_cells(rows, width, tile_rows, tile_columns)
    values = load_wide(cells(x, row, column), mask)
    if slope is None:
        share = 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    else:
        share = sigmoid(values * (slope + cubic * values * values))
    tl.store(cells(out, row, column), values * share, mask)


@kernel("rows")
def open_gates(
    out: Rows,
    x: Rows,
    gates: Rows,
    rows: tl.tensor,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    row, column, mask = own_cells(rows, width, tile_rows, tile_columns)
    opening = sigmoid(load_wide(cells(gates, row, column), mask))
    tl.store(cells(out, row, column), load_wide(cells(x, row, column), mask) * opening, mask)


@kernel("rows")
def cap_rows(
    out: Rows,
    x: Rows,
    cap: tl.tensor,
    rows: tl.tensor,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    row, column, mask = own_cells(rows, width, tile_rows, tile_columns)
    values = load_wide(cells(x, row, column), mask)
    tl.store(cells(out, row, column), cap * tanh(values / cap), mask)


@kernel("rows")
def add_rows(
    out: Rows,
    terms: Rows,
    weights: Rows,
    extra: Rows,
    terms_per_row: tl.constexpr,
    rows: tl.tensor,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    row, column, mask = own_cells(rows, width, tile_rows, tile_columns)
    total = tl.zeros([tile_rows, tile_columns], tl.float32)
    for index in tl.static_range(terms_per_row):
        term = load_wide(cells(terms, row * terms_per_row + index, column), mask)
        if weights is not None:
            term *= load_wide(weights.data + row * weights.stride + index, row < rows)[:, None]
        total += term
    if extra is not None:
        total += load_wide(cells(extra, row, column), mask)
    tl.store(cells(out, row, column), total, mask)
