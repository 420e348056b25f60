"""Decides when the streams that have new tokens run, so that they never fill the event loop.

Sending a message costs far more than one more token in it. A router that sent each as soon as it
could would be busy all the time, and every step of a new request would wait for all the streams.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable

_STREAMS_IN_A_TURN = 16
_SHARE = 0.6  # of a core, that streams may use for long
_BURST_SECONDS = 0.05  # of CPU time that they may use at once
_SHORTEST_REST_SECONDS = 0.005
_LONGEST_WAIT_SECONDS = 0.25  # beyond this they take all the time that there is


class Pacer:
    """A token bucket of CPU time. While it is empty, tokens wait and merge into fewer messages."""

    def __init__(self) -> None:
        self._waiting = deque[tuple[float, Callable[[], None]]]()  # with when each came
        self._is_running = False
        self._credit, self._credited_at = _BURST_SECONDS, time.monotonic()
        self._turn_began = 0.0

    def schedule(self, wakes: Iterable[Callable[[], None]]) -> None:
        """Calls them in order. The tasks that they wake are charged for their next step."""
        now = time.monotonic()
        self._waiting.extend((now, wake) for wake in wakes)
        if not self._is_running:
            self._take_turn()

    def _take_turn(self) -> None:
        waiting, loop = self._waiting, asyncio.get_running_loop()
        self._is_running = bool(waiting)
        if not waiting:
            return
        now = time.monotonic()
        earned, self._credited_at = _SHARE * (now - self._credited_at), now
        self._credit = min(_BURST_SECONDS, self._credit + earned)
        if (rest := min(-self._credit / _SHARE, waiting[0][0] + _LONGEST_WAIT_SECONDS - now)) > 0:
            loop.call_later(max(rest, _SHORTEST_REST_SECONDS), self._take_turn)
            return
        # The loop keeps its order, so just the woken tasks run between these two.
        loop.call_soon(self._begin_turn)
        for _ in range(min(_STREAMS_IN_A_TURN, len(waiting))):
            waiting.popleft()[1]()
        loop.call_soon(self._end_turn)

    def _begin_turn(self) -> None:
        self._turn_began = time.thread_time()

    def _end_turn(self) -> None:
        spent = time.thread_time() - self._turn_began
        self._credit = max(-_BURST_SECONDS, self._credit - spent)
        self._take_turn()
