"""Intervals, in which every split of a model or a cache is described."""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Span:
    """A half-open range along one axis of the whole, unsharded model."""

    start: int
    stop: int

    def __len__(self) -> int:
        return max(0, self.stop - self.start)

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.start, self.stop))

    def __contains__(self, index: int) -> bool:
        return self.start <= index < self.stop

    def __and__(self, other: "Span") -> "Span":
        return Span(max(self.start, other.start), min(self.stop, other.stop))

    def __mul__(self, width: int) -> "Span":
        """From units, such as heads, to their elements."""
        return Span(self.start * width, self.stop * width)

    def within(self, whole: "Span") -> slice:
        """Where this lies in an array that holds `whole`."""
        return slice(self.start - whole.start, self.stop - whole.start)

    def split(self, parts: int) -> list["Span"]:
        """As evenly as can be, longer parts first."""
        size, extra = divmod(len(self), parts)
        edges = [self.start + index * size + min(index, extra) for index in range(parts + 1)]
        return list(map(Span, edges, edges[1:]))

    def pieces(self, longest: int) -> list["Span"]:
        starts = range(self.start, self.stop, longest)
        return [Span(start, min(start + longest, self.stop)) for start in starts]


@dataclass(frozen=True, slots=True)
class Cut:
    """A part of one axis of a tensor, and the length of the whole axis."""

    span: Span
    of: int

    def __len__(self) -> int:
        return len(self.span)

    def __mul__(self, width: int) -> "Cut":
        return Cut(self.span * width, self.of * width)

    def covering(self, size: int) -> "Cut":
        """The groups of that size that it touches, on an axis of groups."""
        return Cut(Span(self.span.start // size, -(-self.span.stop // size)), -(-self.of // size))

    def widened(self, size: int) -> "Cut":
        """To whole groups of that size."""
        return Cut(self.covering(size).span * size & Span(0, self.of), self.of)


def whole(axis: int | Cut) -> Cut:
    """An axis that is given by its length alone is not cut."""
    return axis if isinstance(axis, Cut) else Cut(Span(0, axis), axis)
