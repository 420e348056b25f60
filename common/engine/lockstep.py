"""Keeps replicas that share experts in step. It touches no tensor and no socket.

Each step needs every replica's experts. So a replica with work proposes a step, the others answer
with theirs, an empty one if need be, and all run it at the largest size. With no proposal, all
sleep.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import astuple

from splitserve.common.scheduler.step import StepSize


class Lockstep:
    """With no others, every step starts at once."""

    def __init__(
        self, others: Iterable[int] = (), announce: Callable[[StepSize], None] = lambda _: None
    ) -> None:
        self._announce = announce
        self._theirs: dict[int, deque[StepSize]] = {other: deque() for other in others}
        self._ours: deque[tuple[StepSize, Callable[[StepSize], None]]] = deque()

    @property
    def is_awaited(self) -> bool:
        """Whether another replica has proposed a step that this one has not answered."""
        return any(len(sizes) > len(self._ours) for sizes in self._theirs.values())

    def propose(self, size: StepSize, start: Callable[[StepSize], None]) -> None:
        """Steps start in the order in which they were proposed."""
        self._announce(size)
        self._ours.append((size, start))
        self._settle()

    def receive(self, other: int, size: StepSize) -> None:
        self._theirs[other].append(size)
        self._settle()

    def _settle(self) -> None:
        while self._ours and all(self._theirs.values()):
            size, start = self._ours.popleft()
            sizes = [size, *(theirs.popleft() for theirs in self._theirs.values())]
            start(size if len(sizes) == 1 else StepSize(*map(max, *map(astuple, sizes))))
