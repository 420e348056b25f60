"""The sizes that a step is run at. It touches no tensor."""

from bisect import bisect_left
from dataclasses import dataclass

from splitserve.common.scheduler.step import NO_SLOT, Chunk, StepSize

_DENSEST = 8  # buckets are at most an eighth apart, once that is more than a tile of rows
_FEWEST_MIXED_ROWS = 16


@dataclass(frozen=True, slots=True)
class Shape:
    """All that a captured program depends on."""

    rows: int
    sequences: int
    logit_rows: int
    decode_only: bool
    expert_rows: int  # the room that each replica has in an exchange between experts
    adapted: bool = False  # whether any row has an adapter


def exact_shape(chunks: list[Chunk], agreed: StepSize | None) -> Shape:
    """For a CPU, where a padding row costs as much as a real one and a capture costs little."""
    size, logit_rows = StepSize.of(chunks), sum(chunk.logit_rows for chunk in chunks)
    expert_rows = agreed.tokens if agreed else 0
    return Shape(
        size.tokens, len(chunks), logit_rows, not size.prefills, expert_rows, _is_adapted(chunks)
    )


class Buckets:
    """A few shapes that every step fits into, so that all can be captured at start."""

    def __init__(
        self, max_rows: int, max_sequences: int, max_logit_rows: int, adapters: bool = False
    ) -> None:
        self._kinds = (True, False) if adapters else (False,)
        self._max_logit_rows = max_logit_rows
        self._max_sequences = min(max_sequences, max_rows)
        self._decode = _sizes(1, self._max_sequences)
        self._mixed = _sizes(_FEWEST_MIXED_ROWS, max_rows)

    @property
    def all(self) -> list[Shape]:
        """Largest first, so that the smaller ones reuse its memory."""
        shapes = [self._shape(rows, False, kind) for rows in self._mixed for kind in self._kinds]
        shapes += [self._shape(rows, True, kind) for rows in self._decode for kind in self._kinds]
        return sorted(shapes, key=lambda shape: -shape.rows)

    def fit(self, chunks: list[Chunk], agreed: StepSize | None) -> Shape:
        """Replicas that have agreed on a size get the same shape, but for its adapters."""
        size = agreed or StepSize.of(chunks)
        sizes, rows = (self._mixed, size.tokens) if size.prefills else (self._decode, size.decodes)
        return self._shape(sizes[bisect_left(sizes, rows)], not size.prefills, _is_adapted(chunks))

    def _shape(self, rows: int, decode_only: bool, adapted: bool) -> Shape:
        sequences = min(rows, self._max_sequences)
        return Shape(rows, sequences, min(rows, self._max_logit_rows), decode_only, rows, adapted)


def _is_adapted(chunks: list[Chunk]) -> bool:
    return max([chunk.adapter_slot for chunk in chunks], default=NO_SLOT) != NO_SLOT


def _sizes(size: int, largest: int) -> list[int]:
    sizes = []
    while size < largest:
        sizes.append(size)
        size += min(size, max(16, (1 << size.bit_length() - 1) // _DENSEST))
    return [*sizes, largest]
