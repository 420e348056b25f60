"""Numbers a replica's batches of KV events, and keeps the latest for the routers that follow it."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence

import msgspec

from splitserve.common.cache.events import KVEventBatch, KVEventJournal, hashes_only
from splitserve.common.worker.publisher import EventPublisher

# A router that lags by more misses batches, sees the gap, and asks for a snapshot.
_KEPT_BATCHES = 1024
_BATCHES_PER_MESSAGE = 64


class EventLog:
    def __init__(
        self, journal: KVEventJournal, dp_rank: int, publishers: Sequence[EventPublisher]
    ) -> None:
        self.next_number = 0
        self._journal = journal
        self._dp_rank = dp_rank
        self._publishers = publishers
        self._batches: deque[bytes] = deque(maxlen=_KEPT_BATCHES)
        self._changed = asyncio.Event()
        self._is_closed = False
        journal.on_news = lambda: asyncio.get_running_loop().call_soon(self.flush)
        journal.cleared()  # for a subscriber that knew an earlier process at this address

    def flush(self) -> None:
        if not (events := self._journal.take()):
            return
        now = time.time()
        for publisher in self._publishers:
            publisher.publish(KVEventBatch(now, events, self._dp_rank))
        private = KVEventBatch(now, list(map(hashes_only, events)), self._dp_rank)
        self._batches.append(msgspec.msgpack.encode(private))
        self.next_number += 1
        self._changed.set()
        self._changed.clear()

    async def follow(self, number: int) -> AsyncIterator[tuple[int, list[bytes]]]:
        """Runs of batches from that one on, each with its first number, until the log closes."""
        while not self._is_closed:
            if number >= self.next_number:
                await self._changed.wait()
                continue
            oldest = self.next_number - len(self._batches)
            start = max(0, number - oldest)
            run = list(itertools.islice(self._batches, start, start + _BATCHES_PER_MESSAGE))
            yield oldest + start, run
            number = oldest + start + len(run)

    def close(self) -> None:
        self.flush()
        self._journal.on_news = None
        self._is_closed = True
        self._changed.set()
