"""Keeps one state for a sequence, in a slot, and snapshots of it to start from.

A state belongs to exactly one position and cannot be rolled back, so a cached prefix counts only
as far as a snapshot. A snapshot is a slot under the key of the block that it ends. Kernels write
it in passing and read it as a source, so no state is ever copied, and none need be cleared.

Snapshots are taken at the last block boundary that a later prompt is likely to share, at the end of
its images, where a prompt leaves a cached prefix that had none, and at the reply's latest boundary.
Each is skipped if no slot can be spared.

A chunk with drafts leaves a state after every token that may turn out to be the last right one.
"""

from dataclasses import dataclass

from splitserve.common.base.errors import HandoffError
from splitserve.common.base.spans import Span
from splitserve.common.cache.events import KVEventJournal
from splitserve.common.cache.extent import Extent
from splitserve.common.cache.keys import is_public
from splitserve.common.cache.pool import BlockPool
from splitserve.common.scheduler.groups.base import CacheGroup, Need, Start, StepLimits
from splitserve.common.scheduler.sequence import Sequence
from splitserve.common.scheduler.step import NO_SLOT
from splitserve.common.spec.retention import Retention

FEWEST_SLOTS = 3  # a live state, the snapshot that it started from, and a new one


@dataclass(slots=True)
class _Slots:
    live: int  # its own, and overwritten by each step
    current: int  # has the state after the last scheduled token: `live`, a snapshot, or NO_SLOT
    snapshots: dict[int, int]  # by the count of tokens that they stand for
    planned: set[int]  # where in the prompt to take more
    reply_key: bytes = b""  # of the reply's latest snapshot


class RecurrentGroup(CacheGroup):
    def __init__(
        self, retention: Retention, pool: BlockPool, limits: StepLimits, journal: KVEventJournal
    ) -> None:
        super().__init__(retention, pool, limits, journal)
        self._slots: dict[Sequence, _Slots] = {}

    @classmethod
    def blocks_per_request(cls, retention: Retention, limits: StepLimits) -> int:
        """Its live state, and snapshots of past turns."""
        return 4

    def need(self, sequence: Sequence, keys: list[bytes], start: Start) -> Need:
        """Any transfer brings the state."""
        needed = () if start.by_handoff or start.by_loan else self.needed_blocks(start.position)
        return Need([keys[index] for index in needed], 1)

    def admit(self, sequence: Sequence, need: Need, start: Start) -> None:
        boundary = self._prompt_boundary(sequence)
        planned = {start.seen, boundary, sequence.cache.wanted_snapshot}
        planned.add(sequence.request.images_end // self._block_size * self._block_size)
        if sequence.siblings:
            planned.add(sequence.prompt_length)
        source = {start.position: self._claim(need.hits)[0]} if need.hits else {}
        self._begin(sequence, source, planned)
        if start.by_handoff:
            is_cached = boundary and self._key(sequence, boundary) in self.pool
            sequence.cache.wanted_snapshot = 0 if is_cached else boundary

    def can_fork(self, first: Sequence) -> bool:
        return first.prompt_length in self._slots[first].snapshots and super().can_fork(first)

    def fork(self, first: Sequence, sibling: Sequence) -> None:
        self.pool.hold([slot := self._slots[first].snapshots[first.prompt_length]])
        self._begin(sibling, {first.prompt_length: slot}, set())

    def held(self, sequence: Sequence) -> list[int]:
        slots = self._slots[sequence]
        return [slots.live, *slots.snapshots.values()]

    def most_drafts(self, others_wait: bool) -> int:
        """Each takes a slot. Snapshots fill the pool in time, so any beyond half of it may go."""
        spare = self.pool.free + max(0, self.pool.cached - self.pool.total // 2)
        return spare - FEWEST_SLOTS * others_wait

    def schedule(
        self, sequence: Sequence, stop: int, drafts: int = 0
    ) -> tuple[int, tuple[tuple[int, int], ...]]:
        """The source and the targets of the chunk that ends there."""
        slots, length = self._slots[sequence], max(stop, len(sequence.tokens))
        is_one_token = stop == length == sequence.scheduled + 1
        if is_one_token and stop % self._block_size and stop not in slots.planned:
            source, slots.current = slots.current, slots.live
            return source, ((stop, slots.live),)
        latest = {length - length % self._block_size} if sequence.request.sampling else set()
        for position in range(stop - drafts, stop):
            self._reserve(slots, position)
            latest.add(position)
        targets = {
            position: slots.snapshots[position]
            for position in sorted(slots.planned | latest, reverse=True)
            if sequence.scheduled < position <= stop and self._reserve(slots, position)
        }
        source, slots.current = slots.current, targets.setdefault(stop, slots.live)
        return source, tuple(targets.items())

    def rewind(self, sequence: Sequence, stop: int) -> None:
        """Goes on from the state after the drafts that were right, and drops the later ones."""
        slots = self._slots[sequence]
        if stop in slots.snapshots and stop % self._block_size:
            slots.live, spent = slots.snapshots.pop(stop), slots.live
            self.pool.release([spent])
        slots.current = slots.snapshots.get(stop, slots.live)
        self.pool.release([slots.snapshots.pop(at) for at in list(slots.snapshots) if at > stop])

    def advance(self, sequence: Sequence, computed: int) -> None:
        slots = self._slots[sequence]
        for position, slot in sorted(slots.snapshots.items()):
            if position <= computed and sequence.cache.exact and position % self._block_size == 0:
                self._publish(sequence, slot, position // self._block_size - 1)
                key = self._key(sequence, position)
                if position >= sequence.prompt_length and key != slots.reply_key:
                    # Or one long reply would push every other conversation's snapshot out.
                    self.pool.discard(slots.reply_key)
                    slots.reply_key = key
            exported = position == sequence.cache.wanted_snapshot and not sequence.request.sampling
            if position < computed and not exported:
                self.pool.release([slots.snapshots.pop(position)])

    def park(self, sequence: Sequence, keys: list[bytes]) -> None:
        current = self._slots[sequence].current
        if is_public(keys[-1]):
            self._publish(sequence, current, len(keys) - 1)
        else:
            self.pool.publish(current, keys[-1])

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        del self._slots[sequence]

    def export(self, sequence: Sequence, tokens: Span) -> Extent:
        """With the last tokens go the state after them, and the snapshot that the reader wants."""
        if tokens.stop < len(sequence.tokens):
            return Extent()
        slots = self._slots[sequence]
        snapshot = slots.snapshots.get(sequence.cache.wanted_snapshot)
        return _extent([slots.current] if snapshot is None else [slots.current, snapshot])

    def loan(self, keys: list[bytes], tokens: Span) -> tuple[Span, list[bytes]]:
        return Span(0, 1), [keys[index] for index in self.needed_blocks(tokens.stop)]

    def receive(self, sequence: Sequence, tokens: Span, end: int, offered: Extent) -> Extent:
        if tokens.stop < end:
            return Extent()
        if 0 not in offered.tokens:
            raise HandoffError("the owner offered no recurrent state")
        slots, wanted = self._slots[sequence], sequence.cache.wanted_snapshot
        if end % self._block_size == 0 or end == wanted or sequence.siblings:
            self._reserve(slots, end)
        slots.current = slots.snapshots.get(end, slots.live)
        if 1 in offered.tokens and 0 < wanted < end and self._reserve(slots, wanted):
            return _extent([slots.current, slots.snapshots[wanted]])
        return _extent([slots.current])

    def _begin(self, sequence: Sequence, source: dict[int, int], planned: set[int]) -> None:
        live = self.pool.allocate_one()
        self._slots[sequence] = _Slots(live, next(iter(source.values()), NO_SLOT), source, planned)

    def _reserve(self, slots: _Slots, position: int) -> bool:
        if position not in slots.snapshots and self.pool.available():
            slots.snapshots[position] = self.pool.allocate_one()
        return position in slots.snapshots

    def _prompt_boundary(self, sequence: Sequence) -> int:
        return sequence.request.restart_position // self._block_size * self._block_size

    def _key(self, sequence: Sequence, position: int) -> bytes:
        return sequence.cache.keys[position // self._block_size - 1]


def _extent(slots: list[int]) -> Extent:
    return Extent(Span(0, len(slots)), slots)
