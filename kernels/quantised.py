"""A quantised matrix: the one form into which every checkpoint's format is parsed.

Weight formats are read with the configs, by programs that have no torch. So this module imports
none, and calls the methods of the tensors that it is handed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Tensor = Any  # torch's
Encoding = Literal["int4", "int5", "int6", "int8", "fp4", "fp8"]

BITS: dict[Encoding, int] = {"int4": 4, "int5": 5, "int6": 6, "int8": 8, "fp4": 4, "fp8": 8}
WHOLE_ROW = 1 << 30
SMALLEST_GROUP = 16  # and any group is a multiple of it, but in fp8
_UNEVEN_GROUP = 32  # what is left of a group is padded to a multiple of this


def _minifloats(exponent_bits: int, mantissa_bits: int) -> list[float]:
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
    sizes = [
        (bool(exponent) + mantissa / steps) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for mantissa in range(steps)
    ]
    return sizes + [-size for size in sizes]


_LEVELS = {"fp4": _minifloats(2, 1), "fp8": _minifloats(4, 3)}


class Factor(NamedTuple):
    """A value for each output and each group of `size` columns. The last group may be short."""

    values: Tensor  # [outputs, groups]: float32, float16, bfloat16, float8_e4m3fn or _e8m0fnu, int8
    size: int = WHOLE_ROW


@dataclass(frozen=True, slots=True)
class Quantised:
    """A weight is its code's level times the product of `scales`, less the product of `offsets`.

    An integer code's level is the code less `zero`. An fp4 or fp8 code has the bits of an E2M1 or
    E4M3 float, and no offsets.
    """

    encoding: Encoding
    codes: Tensor  # [outputs, columns] uint8, one code in each
    scales: tuple[Factor, ...]  # one or two
    offsets: tuple[Factor, ...] = ()  # up to two
    zero: int = 0
    # The input that each column multiplies, or -1 for none. Without it, column n takes input n.
    sources: NDArray[np.int32] | None = None

    @property
    def inputs(self) -> int:
        return int(self.codes.shape[-1] if self.sources is None else self.sources.max() + 1)

    @property
    def factors(self) -> tuple[Factor, ...]:
        return self.scales + self.offsets

    @property
    def group(self) -> int:
        """The most columns that share all their factors."""
        return math.gcd(*(factor.size for factor in self.factors))

    @property
    def nbytes(self) -> int:
        """Once its codes are packed."""
        factors = sum(factor.values.nbytes for factor in self.factors)
        return int(self.codes.numel() * BITS[self.encoding] // 8 + factors)

    @property
    def kind(self) -> object:
        """Matrices of one kind can be stacked, and differ only in their values and sources."""
        factors = [(factor.values.dtype, factor.size) for factor in self.factors]
        shape = self.codes.shape[-1], self.sources is None
        return self.encoding, self.zero, len(self.scales), factors, shape

    def with_factors(self, change: Callable[[Factor], Factor], **fields: Any) -> Self:
        scales, offsets = tuple(map(change, self.scales)), tuple(map(change, self.offsets))
        return replace(self, scales=scales, offsets=offsets, **fields)

    def __getitem__(self, rows: Any) -> Self:
        return self.with_factors(lambda f: Factor(f.values[rows], f.size), codes=self.codes[rows])

    def keep(self, start: int, count: int) -> Self:
        """Only those columns are inputs. A rank's part may begin and end inside a group."""
        columns = self.codes.shape[1]
        if count == columns:
            return self
        sources = np.arange(-start, columns - start, dtype=np.int32)
        return replace(self, sources=np.where((sources >= 0) & (sources < count), sources, -1))

    def regroup(self, groups: NDArray[np.integer[Any]]) -> Self:
        """For act-order, where column n takes the factors of `groups[n]`, wherever it stands.

        The columns are sorted by group. A rank that has only some of them has uneven groups, and
        pads them to the worst case, so that all its experts have one shape.
        """
        count, whole = self.scales[0].values.shape[1], self.group
        sizes = np.bincount(groups, minlength=count)
        size = whole if (sizes == whole).all() else math.gcd(whole, _UNEVEN_GROUP)
        runs = -(-sizes // size)
        total = count if (sizes == whole).all() else (len(groups) + count * (size - 1)) // size
        order = np.argsort(groups, kind="stable")
        padding_before = np.cumsum(runs * size - sizes) - (runs * size - sizes)
        sources = np.full(total * size, -1, dtype=np.int32)
        sources[np.arange(len(groups)) + padding_before[groups[order]]] = order
        owners = np.pad(np.repeat(np.arange(count), runs), (0, total - runs.sum()))
        picks = self.codes[:0].long().new_tensor(sources.clip(0))
        return self.with_factors(
            lambda factor: Factor(factor.values[:, owners], size),
            codes=self.codes.gather(1, picks.expand(len(self.codes), -1)),  # faster than indexing
            sources=sources,
        )

    def dequantise(self) -> Tensor:
        """[outputs, inputs] in float32."""
        columns = np.arange(self.codes.shape[1])

        def product(factors: tuple[Factor, ...]) -> Any:
            return math.prod(values.float()[:, columns // size] for values, size in factors)

        scales = product(self.scales)
        levels = _LEVELS.get(self.encoding) or [code - self.zero for code in range(256)]
        weights = scales.new_tensor(levels)[self.codes.int()].mul_(scales)
        if self.offsets:
            weights -= product(self.offsets)
        if self.sources is None:
            return weights
        return weights[:, np.argsort(self.sources)[-self.inputs :]]
