"""How many draft tokens were accepted, as replies and metrics report it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest


@dataclass(slots=True)
class DraftCounts:
    """How many tokens were checked and kept, at each position of a draft."""

    drafted: list[int] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)

    def add(self, drafted: int, accepted: int) -> None:
        self.drafted = summed([self.drafted, [1] * drafted])
        self.accepted = summed([self.accepted, [1] * accepted + [0] * (drafted - accepted)])


def summed(counts: Iterable[Sequence[int]]) -> list[int]:
    """Position by position."""
    return list(map(sum, zip_longest(*counts, fillvalue=0)))
