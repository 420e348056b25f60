"""Progress as log lines, which stay readable when several processes share a terminal."""

import logging
import time

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 2


class Progress:
    def __init__(self, task: str, total_bytes: int) -> None:
        self._task = task
        self._total = max(total_bytes, 1)
        self._done = 0
        self._next_line = 0.0

    def advance(self, size: int) -> None:
        if (now := time.monotonic()) >= self._next_line:
            self._next_line = now + _SECONDS_BETWEEN_LINES
            share = 100 * self._done // self._total
            logger.info("%s: %d%% of %.2f GiB", self._task, share, self._total / 2**30)
        self._done += size
