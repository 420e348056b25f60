"""How likely a drafted token is to be right, from how the latest ones fared."""

from collections import defaultdict

_WEIGHT_OF_PRIOR = 3  # in tokens


class AcceptanceRates:
    """One for each kind of draft. With no news they decay, so that drafting is tried again."""

    def __init__(self) -> None:
        self._right: defaultdict[int, float] = defaultdict(float)
        self._tried: defaultdict[int, float] = defaultdict(float)

    def estimate(self, kind: int, prior: float) -> float:
        right, tried = self._right[kind], self._tried[kind]
        return (right + _WEIGHT_OF_PRIOR * prior) / (tried + _WEIGHT_OF_PRIOR)

    def add(self, kind: int, draft: list[int], sampled: list[int]) -> None:
        """What follows a wrong token says nothing."""
        for drafted, true in zip(draft, sampled, strict=False):
            self._tried[kind] += 1
            if drafted != true:
                return
            self._right[kind] += 1

    def decay(self, kept: float) -> None:
        for kind in self._tried:
            self._right[kind] *= kept
            self._tried[kind] *= kept
