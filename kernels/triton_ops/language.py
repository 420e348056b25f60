"""How kernels are declared, and the device functions that they share."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import triton
import triton.language as tl
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

INFINITY = tl.constexpr(float("inf"))
NAN_BITS = tl.constexpr(0x7FC00000)


def kernel(*varying: str) -> Callable[[Callable[..., None]], triton.JITFunction]:
    """`varying` names the arguments whose value or alignment must not cause a recompilation."""
    return lambda function: triton.jit(function, do_not_specialize=varying)


def device_function(function: Function) -> Function:
    return cast(Function, triton.jit(function))


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


class Rows(NamedTuple):
    """An activation, as a kernel takes it."""

    data: tl.tensor
    stride: tl.tensor


def rows_of(x: Tensor | None) -> Rows | None:
    return None if x is None else Rows(x, x.stride(0))


@device_function
def cells(x: Rows, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """[rows, columns] pointers."""
    return x.data + rows.to(tl.int64)[:, None] * x.stride + columns[None, :]


@device_function
def load_wide(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@device_function
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """On tensor cores. Float32 takes three passes, which keep nearly all of its precision."""
    if a.dtype != b.dtype:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, sums, input_precision="tf32x3")


@device_function
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x.to(tl.float32)) < INFINITY


@device_function
def finite_rows(x: tl.tensor) -> tl.tensor:
    return tl.min(is_finite(x).to(tl.int32), axis=1) > 0


@device_function
def nan_unless(condition: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(condition, x, tl.full([], NAN_BITS, tl.int32).to(tl.float32, bitcast=True))


@device_function
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


@device_function
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@device_function
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * sigmoid(2 * x) - 1


@device_function
def log1p(x: tl.tensor) -> tl.tensor:
    """The quotient undoes the rounding of 1 + x."""
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * (x / (rounded - 1)))


@device_function
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 20, x, log1p(tl.exp(x)))


def ragged_tiles(items: int, sequences: int, size: int) -> int:
    """Enough tiles for any division of the items among sequences, if none is shared."""
    return items // size + sequences if items else 0


@device_function
def locate_tile(
    tile: tl.tensor,
    row_starts: tl.tensor,
    sequences: tl.tensor,
    items_per_row: tl.constexpr,
    size: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The sequence that owns one of `ragged_tiles`, and the tile's first item within it.

    A sequence's tiles start at its first item // size + its index, which needs no prefix sum. So
    its last tile may be empty.
    """
    low, high, first_tile = tile * 0, sequences, tile * 0
    while high - low > 1:
        middle = (low + high) // 2
        start = tl.load(row_starts + middle) * items_per_row // size + middle
        first_tile = tl.where(start <= tile, start, first_tile)
        low, high = tl.where(start <= tile, middle, low), tl.where(start <= tile, high, middle)
    return low, (tile - first_tile) * size
