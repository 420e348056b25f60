"""RMS norms."""

import torch
import triton.language as tl
from torch import Tensor

from splitserve.kernels.triton_ops.language import (
    Rows,
    ceil_div,
    cells,
    device_function,
    kernel,
    load_wide,
    power_of_two,
    rows_of,
)
from splitserve.kernels.triton_ops.launcher import Launcher
from splitserve.kernels.triton_ops.pointwise import own_cells
from splitserve.kernels.triton_ops.tuning import RowTile


class NormOps(Launcher):
    def add_norm(
        self,
        x: Tensor | None,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        x_scale: float = 1.0,
        sum_scale: float = 1.0,
        bias: Tensor | None = None,
    ) -> Tensor:
        rows, width = residual.shape
        out, tile = self.empty(rows, width), RowTile.whole(width)
        self._launch(
            add_and_norm,
            tile.grid(rows, width),
            *map(rows_of, (out, x, residual)),
            weight=weight,
            bias=bias,
            eps=float(eps),
            x_scale=float(x_scale),
            sum_scale=float(sum_scale),
            rows=rows,
            width=width,
            tile_rows=tile.rows,
            tile_columns=tile.columns,
            warps=tile.warps,
        )
        return out

    def head_squares(self, x: Tensor, head_dim: int) -> Tensor:
        rows, heads, tile = len(x), x.shape[1] // head_dim, RowTile.whole(head_dim)
        out, sizes = self.empty(rows, heads, torch.float32), (head_dim, tile.rows, tile.columns)
        grid = (*tile.grid(rows, head_dim), heads)
        self._launch(square_heads, grid, rows_of(out), rows_of(x), rows, *sizes)
        return out

    def span_norm(
        self, y: Tensor, squares: Tensor, weight: Tensor, eps: float, span: int, first: int = 0
    ) -> Tensor:
        heads, head_dim = weight.shape
        out, tile = self.empty(*y.shape), RowTile.split(span * head_dim)
        spans = ceil_div(first + heads, span) - first // span
        self._launch(
            norm_spans,
            (*tile.grid(len(y), span * head_dim), spans),
            *map(rows_of, (out, y, squares)),
            weight=weight,
            eps=float(eps),
            rows=len(y),
            first=first,
            heads=heads,
            head_dim=head_dim,
            span=span,
            padded_span=power_of_two(span),
            tile_rows=tile.rows,
            tile_columns=tile.columns,
        )
        return out


@device_function
def inverse_rms(squares: tl.tensor, count: tl.constexpr, eps: tl.tensor) -> tl.tensor:
    """[rows, 1]"""
    return tl.rsqrt(tl.sum(squares, axis=1) / count + eps)[:, None]


@kernel("rows")
def add_and_norm(
    out: Rows,
    x: Rows,
    residual: Rows,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    x_scale: tl.tensor,
    sum_scale: tl.tensor,
    rows: tl.tensor,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    row, column, mask = own_cells(rows, width, tile_rows, tile_columns)
    gains = load_wide(weight + column[None, :], (column < width)[None, :])
    total = load_wide(cells(residual, row, column), mask)
    if x is not None:
        total = (total + load_wide(cells(x, row, column), mask) * x_scale) * sum_scale
        tl.store(cells(residual, row, column), total, mask)
    if bias is not None:
        total = tl.where(mask, total - (tl.sum(total, axis=1) / width)[:, None], 0.0)
    normed = total * inverse_rms(total * total, width, eps) * gains
    if bias is not None:
        normed += load_wide(bias + column[None, :], (column < width)[None, :])
    tl.store(cells(out, row, column), normed, mask)


@kernel("rows")
def square_heads(
    out: Rows,
    x: Rows,
    rows: tl.tensor,
    head_dim: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    row, column, mask = own_cells(rows, head_dim, tile_rows, tile_columns)
    head = tl.program_id(2)
    values = load_wide(cells(x, row, head * head_dim + column), mask)
    tl.store(out.data + row * out.stride + head, tl.sum(values * values, axis=1), row < rows)


@kernel("rows")
def norm_spans(
    out: Rows,
    y: Rows,
    squares: Rows,
    weight: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    first: tl.constexpr,
    heads: tl.constexpr,
    head_dim: tl.constexpr,
    span: tl.constexpr,
    padded_span: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    row, column, mask = own_cells(rows, span * head_dim, tile_rows, tile_columns)
    start, head = (first // span + tl.program_id(2)) * span, tl.arange(0, padded_span)
    in_span = (row < rows)[:, None] & (head < span)[None, :]
    scales = inverse_rms(
        load_wide(cells(squares, row, start + head), in_span), span * head_dim, eps
    )
    column += (start - first) * head_dim
    held = ((column >= 0) & (column < heads * head_dim))[None, :]
    values = load_wide(cells(y, row, column), mask & held)
    gains = load_wide(weight + column[None, :], held)
    tl.store(cells(out, row, column), values * scales * gains, mask & held)
