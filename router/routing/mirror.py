"""Keeps one worker's part of the index equal to its cache, and knows when it no longer is."""

from collections.abc import Iterable, Sequence

import msgspec

from splitserve.common.cache.events import (
    CHECKPOINT_GROUP,
    KV_GROUP,
    AllBlocksCleared,
    Batch,
    BlockStored,
    Event,
)
from splitserve.router.routing.index import IndexedCache

_NUMBER_BYTES = 8
_BATCHES = msgspec.msgpack.Decoder(Batch)


def parse_message(frames: Sequence[bytes]) -> tuple[int, list[Event]] | None:
    """A batch's sequence number and events, or None if any of it is malformed."""
    if len(frames) != 3 or len(frames[1]) != _NUMBER_BYTES:
        return None
    try:
        return int.from_bytes(frames[1]), _BATCHES.decode(frames[2]).events
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


class Mirror:
    def __init__(self, cache: IndexedCache) -> None:
        self.cache = cache
        self.needs_snapshot = True
        self.next_event = 0
        self.resyncs = 0
        self.dropped_events = 0
        self.malformed_events = 0

    def receive(self, frames: Sequence[bytes]) -> None:
        if (message := parse_message(frames)) is None:
            # If it was one of the worker's batches, its number is now missing.
            self.malformed_events += 1
            return
        number, events = message
        self.expect(number)
        if number == self.next_event and not self.needs_snapshot:
            self.apply(events)
            self.next_event += 1

    def apply(self, events: list[Event]) -> None:
        for event in events:
            self._apply(event)
        self.cache.settle_claims()

    def expect(self, next_event: int) -> None:
        """Every batch before that one should have arrived by now."""
        if next_event > self.next_event and not self.needs_snapshot:
            self.dropped_events += next_event - self.next_event
            self.needs_snapshot = True

    def restore(self, next_event: int, blocks: Iterable[int], checkpoints: Iterable[int]) -> None:
        self.cache.replace(blocks, checkpoints)
        self.cache.settle_claims()
        self.next_event, self.needs_snapshot = next_event, False
        self.resyncs += 1

    def _apply(self, event: Event) -> None:
        if isinstance(event, AllBlocksCleared):
            self.cache.replace()
            return
        shelves = {KV_GROUP: self.cache.blocks, CHECKPOINT_GROUP: self.cache.checkpoints}
        if (shelf := shelves.get(event.group_idx or KV_GROUP)) is not None:
            (shelf.add if isinstance(event, BlockStored) else shelf.remove)(event.block_hashes)
