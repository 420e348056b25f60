"""Keeps one worker's part of the index equal to its cache, and knows when it no longer is."""

from collections.abc import Iterable, Sequence

import msgspec

from splitserve.common.cache.events import AllBlocksCleared, BlockStored, Event, KVEventBatch
from splitserve.router.routing.index import IndexedCache

_BATCHES = msgspec.msgpack.Decoder(KVEventBatch)


class CacheMirror:
    def __init__(self, cache: IndexedCache) -> None:
        self.cache = cache
        self.needs_snapshot = True
        self.next_event = 0
        self.resyncs = 0
        self.dropped_events = 0
        self.malformed_events = 0

    def receive(self, first: int, batches: Sequence[bytes]) -> None:
        """Takes batches that follow each other, and the sequence number of the first."""
        self.expect(first)
        for number, batch in enumerate(batches, first):
            if number == self.next_event and not self.needs_snapshot:
                self._receive(batch)

    def apply(self, events: list[Event]) -> None:
        for event in events:
            self._apply(event)
        self.cache.settle_claims()

    def expect(self, next_event: int) -> None:
        """Every batch before that one should have arrived by now."""
        if next_event > self.next_event and not self.needs_snapshot:
            self.dropped_events += next_event - self.next_event
            self.needs_snapshot = True

    def restore(self, next_event: int, hashes_by_group: Sequence[Iterable[int]]) -> None:
        self.cache.replace(hashes_by_group)
        self.cache.settle_claims()
        self.next_event, self.needs_snapshot = next_event, False
        self.resyncs += 1

    def _receive(self, batch: bytes) -> None:
        try:
            events = _BATCHES.decode(batch).events
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            self.malformed_events += 1
            self.needs_snapshot = True
        else:
            self.apply(events)
            self.next_event += 1

    def _apply(self, event: Event) -> None:
        if isinstance(event, AllBlocksCleared):
            self.cache.replace()
        elif 0 <= (number := event.group_idx or 0) < len(self.cache.groups):
            group = self.cache.groups[number]
            (group.add if isinstance(event, BlockStored) else group.remove)(event.block_hashes)
