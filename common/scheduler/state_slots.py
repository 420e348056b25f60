"""Who holds each slot of recurrent state, and where checkpoints are taken. It touches no tensor.

A state belongs to exactly one position and cannot be rolled back, so a cached prefix counts only
as far as a checkpoint. A checkpoint is a slot under the key of the block that it ends. Kernels
write it in passing and read it as a source, so no state is ever copied, and none need be cleared.

Checkpoints are taken at the prompt's last block boundary, where a prompt leaves a cached prefix
that had none, and at the reply's latest boundary. Each is skipped if no slot can be spared.

A chunk with drafts leaves a state after every token that may turn out to be the last right one.
"""

from splitserve.common.cache.events import CHECKPOINT_GROUP, Journal
from splitserve.common.cache.keys import is_public
from splitserve.common.cache.pool import BlockPool
from splitserve.common.scheduler.sequence import Sequence, Slots
from splitserve.common.scheduler.step import NO_SLOT

FEWEST_SLOTS = 3  # a live state, the checkpoint that it started from, and a new one


class StateSlots:
    def __init__(self, pool: BlockPool, block_size: int, journal: Journal) -> None:
        self.pool = pool
        self._journal = journal
        self._block_size = block_size

    @property
    def spare_for_drafts(self) -> int:
        """Checkpoints in time fill the pool, so drafts may evict those beyond half of it."""
        return self.pool.free + max(0, self.pool.cached - self.pool.total // 2)

    def restorable(self, keys: list[bytes]) -> int:
        """How many of those blocks lead up to a checkpoint."""
        return next((n for n in range(len(keys), 0, -1) if keys[n - 1] in self.pool), 0)

    def has_room(self, claiming: list[bytes], without: list[Sequence]) -> bool:
        """For one more sequence that starts from those checkpoints, once the others have left."""
        leaving = (slot for other in without for slot in _held_slots(other))
        return self.pool.available(claiming) + self.pool.freed_by(leaving, claiming) >= 1

    def admit(self, sequence: Sequence, source_key: bytes, start: int, stored: int) -> None:
        """To go on from that checkpoint, if any, at `start`. KV is there for `stored` tokens."""
        keys = [source_key] if source_key else []
        source = self.pool.claim(keys)
        if keys and not is_public(source_key):
            self.pool.withdraw(source_key)
        planned = {stored, self._prompt_boundary(sequence), sequence.wanted_checkpoint}
        if sequence.siblings:
            planned.add(sequence.prompt_length)
        self._begin(sequence, {start: source[0]} if source else {}, planned)

    def fork(self, first: Sequence, sibling: Sequence) -> bool:
        """Lets the sibling go on from the state after their prompt, if that was kept."""
        assert first.slots is not None
        slot = first.slots.checkpoints.get(first.prompt_length)
        if slot is None or not self.pool.available():
            return False
        self.pool.hold([slot])
        self._begin(sibling, {first.prompt_length: slot}, set())
        return True

    def park(self, sequence: Sequence, key: bytes) -> None:
        assert sequence.slots is not None
        if self.pool.publish(sequence.slots.current, key) and is_public(key):
            self._record(sequence, sequence.computed)

    def missing_checkpoint(self, sequence: Sequence) -> int:
        """The one to ask a prefill worker for, or 0."""
        boundary = self._prompt_boundary(sequence)
        return 0 if boundary and self._key(sequence, boundary) in self.pool else boundary

    def receive(self, sequence: Sequence, stop: int, with_checkpoint: bool) -> list[int]:
        """The slots into which to read the state after `stop` tokens, and the wanted checkpoint."""
        slots, wanted = sequence.slots, sequence.wanted_checkpoint
        assert slots is not None
        if stop % self._block_size == 0 or stop == wanted or sequence.siblings:
            self._reserve(slots, stop)
        slots.current = slots.checkpoints.get(stop, slots.live)
        if with_checkpoint and 0 < wanted < stop and self._reserve(slots, wanted):
            return [slots.current, slots.checkpoints[wanted]]
        return [slots.current]

    def schedule(
        self, sequence: Sequence, stop: int, drafts: int = 0
    ) -> tuple[int, tuple[tuple[int, int], ...]]:
        """The source and the targets of the chunk that ends there. Each draft takes a free slot."""
        slots, length = sequence.slots, max(stop, len(sequence.tokens))
        assert slots is not None
        is_one_token = stop == length == sequence.scheduled + 1
        if is_one_token and stop % self._block_size and stop not in slots.planned:
            source, slots.current = slots.current, slots.live
            return source, ((stop, slots.live),)
        latest = {length - length % self._block_size} if sequence.sampling else set()
        for position in range(stop - drafts, stop):
            self._reserve(slots, position)
            latest.add(position)
        targets = {
            position: slots.checkpoints[position]
            for position in sorted(slots.planned | latest, reverse=True)
            if sequence.scheduled < position <= stop and self._reserve(slots, position)
        }
        source, slots.current = slots.current, targets.setdefault(stop, slots.live)
        return source, tuple(targets.items())

    def keep(self, sequence: Sequence, stop: int) -> None:
        """Goes on from the state after the drafts that were right, and drops the later ones."""
        slots = sequence.slots
        assert slots is not None
        if stop in slots.checkpoints and stop % self._block_size:
            slots.live, spent = slots.checkpoints.pop(stop), slots.live
            self.pool.release([spent])
        slots.current = slots.checkpoints.get(stop, slots.live)
        self.pool.release(
            [slots.checkpoints.pop(at) for at in list(slots.checkpoints) if at > stop]
        )

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Publishes the checkpoints that have been written, and lets go of those now behind."""
        slots = sequence.slots
        assert slots is not None
        for position, slot in sorted(slots.checkpoints.items()):
            if position <= computed and sequence.exact and position % self._block_size == 0:
                key = self._key(sequence, position)
                if self.pool.publish(slot, key):
                    self._record(sequence, position)
                if position >= sequence.prompt_length and key != slots.reply_key:
                    # Or one long reply would push every other conversation's checkpoint out.
                    self.pool.discard(slots.reply_key)
                    slots.reply_key = key
            exported = sequence.sampling is None and position == sequence.wanted_checkpoint
            if position < computed and not exported:
                self.pool.release([slots.checkpoints.pop(position)])

    def release(self, sequence: Sequence) -> None:
        self.pool.release(_held_slots(sequence))
        sequence.slots = None

    def _begin(self, sequence: Sequence, source: dict[int, int], planned: set[int]) -> None:
        live = self.pool.allocate_one()
        sequence.slots = Slots(live, next(iter(source.values()), NO_SLOT), source, planned)

    def _record(self, sequence: Sequence, position: int) -> None:
        index = position // self._block_size - 1
        self._journal.stored(
            CHECKPOINT_GROUP, sequence.keys, sequence.tokens, index, sequence.namespace.salt
        )

    def _reserve(self, slots: Slots, position: int) -> bool:
        if position not in slots.checkpoints and self.pool.available():
            slots.checkpoints[position] = self.pool.allocate_one()
        return position in slots.checkpoints

    def _prompt_boundary(self, sequence: Sequence) -> int:
        """The last that the same prompt could start from, as its last token is always computed."""
        return (sequence.prompt_length - 1) // self._block_size * self._block_size

    def _key(self, sequence: Sequence, position: int) -> bytes:
        return sequence.keys[position // self._block_size - 1]


def _held_slots(sequence: Sequence) -> list[int]:
    return [slots.live, *slots.checkpoints.values()] if (slots := sequence.slots) else []
