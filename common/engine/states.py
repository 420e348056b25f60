"""Who holds each slot of recurrent state, and where checkpoints are taken. It touches no tensor.

A state belongs to exactly one position and cannot be rolled back, so a cached prefix counts only
as far as a checkpoint. A checkpoint is a slot under the key of the block that it ends. Kernels
write it in passing and read it as a source, so no state is ever copied, and none need be cleared.

Checkpoints are taken at the prompt's last block boundary, where a prompt leaves a cached prefix
that had none, and at the reply's latest boundary. Each is skipped if no slot can be spared.
"""

from functools import partial

from splitserve.common.cache.events import CHECKPOINT_GROUP, Journal
from splitserve.common.cache.pool import BlockPool
from splitserve.common.engine.sequence import Sequence, Slots
from splitserve.common.engine.step import NO_SLOT

FEWEST_SLOTS = 3  # a live state, the checkpoint that it started from, and a new one


class StateSlots:
    def __init__(self, slots: int, block_size: int, journal: Journal) -> None:
        self.pool = BlockPool(slots, partial(journal.removed, CHECKPOINT_GROUP))
        self._journal = journal
        self._block_size = block_size

    def restorable(self, keys: list[bytes]) -> int:
        """How many of those blocks lead up to a checkpoint."""
        return next((n for n in range(len(keys), 0, -1) if self.pool.find([keys[n - 1]])), 0)

    def admit(self, sequence: Sequence, restored: int, cached: int) -> bool:
        """To go on from the checkpoint after `restored` blocks, when KV is there for `cached`."""
        source = self.pool.find([sequence.keys[restored - 1]]) if restored else []
        if not self.pool.available(keeping=source):
            return False
        self.pool.hold(source)
        size = self._block_size
        sequence.slots = Slots(
            live=self.pool.allocate(1)[0],
            current=source[0] if source else NO_SLOT,
            checkpoints={restored * size: source[0]} if source else {},
            planned={cached * size, self._prompt_boundary(sequence), sequence.wanted_checkpoint},
        )
        return True

    def missing_checkpoint(self, sequence: Sequence) -> int:
        """The one to ask a prefill worker for, or 0."""
        boundary = self._prompt_boundary(sequence)
        return 0 if boundary and self.pool.find([self._key(sequence, boundary)]) else boundary

    def receive(self, sequence: Sequence, stop: int, with_checkpoint: bool) -> list[int]:
        """The slots into which to read the state after `stop` tokens, and the wanted checkpoint."""
        slots, wanted = sequence.slots, sequence.wanted_checkpoint
        assert slots is not None
        if stop % self._block_size == 0 or stop == wanted:
            self._reserve(slots, stop)
        slots.current = slots.checkpoints.get(stop, slots.live)
        if with_checkpoint and 0 < wanted < stop and self._reserve(slots, wanted):
            return [slots.current, slots.checkpoints[wanted]]
        return [slots.current]

    def schedule(self, sequence: Sequence, stop: int) -> tuple[int, tuple[tuple[int, int], ...]]:
        """The source and the targets of the chunk that ends there."""
        slots, length = sequence.slots, max(stop, len(sequence.tokens))
        assert slots is not None
        latest = {length - length % self._block_size} if sequence.sampling else set()
        targets = {
            position: slots.checkpoints[position]
            for position in sorted(slots.planned | latest, reverse=True)
            if sequence.scheduled < position <= stop and self._reserve(slots, position)
        }
        source, slots.current = slots.current, targets.setdefault(stop, slots.live)
        return source, tuple(targets.items())

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Publishes the checkpoints that have been written, and lets go of those now behind."""
        slots = sequence.slots
        assert slots is not None
        for position, slot in sorted(slots.checkpoints.items()):
            if position <= computed and sequence.exact and position % self._block_size == 0:
                key = self._key(sequence, position)
                if self.pool.publish(slot, key):
                    index = position // self._block_size - 1
                    self._journal.stored(CHECKPOINT_GROUP, sequence.keys, sequence.tokens, index)
                if position >= sequence.prompt_length and key != slots.reply_key:
                    # Or one long reply would push every other conversation's checkpoint out.
                    self.pool.discard(slots.reply_key)
                    slots.reply_key = key
            exported = sequence.sampling is None and position == sequence.wanted_checkpoint
            if position < computed and not exported:
                self.pool.release([slots.checkpoints.pop(position)])

    def release(self, sequence: Sequence) -> None:
        if slots := sequence.slots:
            self.pool.release([slots.live, *slots.checkpoints.values()])
        sequence.slots = None

    def _reserve(self, slots: Slots, position: int) -> bool:
        if position not in slots.checkpoints and self.pool.available():
            [slots.checkpoints[position]] = self.pool.allocate(1)
        return position in slots.checkpoints

    def _prompt_boundary(self, sequence: Sequence) -> int:
        """The last that the same prompt could start from, as its last token is always computed."""
        return (sequence.prompt_length - 1) // self._block_size * self._block_size

    def _key(self, sequence: Sequence, position: int) -> bytes:
        return sequence.keys[position // self._block_size - 1]
