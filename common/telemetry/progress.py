"""Progress as log lines, which stay readable when several processes share a terminal."""

import logging
import time

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 2


def log_progress(task: str, done_bytes: float, total_bytes: float) -> None:
    share = min(100, 100 * done_bytes / max(total_bytes, 1))
    logger.info("%s: %d%% of %.0f MB", task, share, total_bytes / 1e6)


class Progress:
    def __init__(self, task: str, total_bytes: int) -> None:
        self._task = task
        self._total = total_bytes
        self._done = 0
        self._next_line = 0.0

    def advance(self, size: int) -> None:
        if (now := time.monotonic()) >= self._next_line:
            self._next_line = now + SECONDS_BETWEEN_LINES
            log_progress(self._task, self._done, self._total)
        self._done += size
