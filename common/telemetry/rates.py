"""Speeds, as a router needs them to predict what a request will cost."""

_KEPT = 0.9


class Rate:
    """Work per second, over the last few dozen pieces of work. Large pieces count for more."""

    def __init__(self) -> None:
        self._work = 0.0
        self._seconds = 0.0

    @property
    def per_second(self) -> float:
        return self._work / self._seconds if self._seconds else 0.0

    def add(self, work: float, seconds: float) -> None:
        self._work = self._work * _KEPT + work
        self._seconds = self._seconds * _KEPT + seconds
