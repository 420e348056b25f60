"""What a sequence leaves in the cache, and what it finds there. It touches no tensor.

A sequence that gives up its blocks before its end is *parked*: its partly filled block and its
recurrent state are left in the cache too. They can be evicted like anything else, but while they
last, it goes on from exactly where it stopped: on this worker, or on one that borrows them.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from splitserve.common.base.spans import Span
from splitserve.common.cache.copies import Copy
from splitserve.common.cache.events import CHECKPOINT_GROUP, KV_GROUP, Journal
from splitserve.common.cache.keys import extend_keys, is_public, lossy_key, tail_key
from splitserve.common.cache.layout import blocks_for
from splitserve.common.cache.pool import BlockPool, Way
from splitserve.common.scheduler.sequence import Sequence
from splitserve.common.scheduler.state_slots import StateSlots


class Capacity(NamedTuple):
    blocks: int
    slots: int = 0  # for a model with recurrent layers
    host_blocks: int = 0
    host_slots: int = 0


class Match(NamedTuple):
    keys: list[bytes]  # of the blocks that are cached
    stored: int  # the tokens in those
    usable: int  # how many of them it could go on from
    state_key: bytes = b""  # of the recurrent state there
    exact: bool = True


class Loan(NamedTuple):
    stop: int
    blocks: list[int]
    slots: list[int]
    exact: bool
    drafter_stop: int  # the deferred pages are filled up to this position


class PrefixCache:
    def __init__(self, capacity: Capacity, block_size: int) -> None:
        self.journal = Journal(block_size)
        self.block_size = block_size
        self._copies: list[Copy] = []
        self.pool = self._pool(KV_GROUP, capacity.blocks, capacity.host_blocks)
        self.states: StateSlots | None = None
        if capacity.slots:
            slots = self._pool(CHECKPOINT_GROUP, capacity.slots, capacity.host_slots)
            self.states = StateSlots(slots, block_size, self.journal)

    @property
    def pools(self) -> list[BlockPool]:
        return [self.pool, self.states.pool] if self.states else [self.pool]

    def take_copies(self) -> list[Copy]:
        """Every rank must make them, in order, before its next step or transfer."""
        copies, self._copies = self._copies, []
        return copies

    def look_up(self, sequence: Sequence) -> Match:
        if sequence.parked_at and (parked := self._find_parked(sequence)):
            return parked
        size = self.block_size
        # The last token is always computed, since its logits are not cached.
        keys = self._keys(sequence)[: (len(sequence.tokens) - 1) // size]
        keys = list(itertools.takewhile(self.pool.__contains__, keys))
        # Nor are those of the tokens that it has yet to score.
        usable = keys[: len(sequence.scores) // size] if sequence.is_scoring else keys
        if self.states is None:
            return Match(keys, len(keys) * size, len(usable) * size)
        count = self.states.restorable(usable)
        return Match(keys, len(keys) * size, count * size, keys[count - 1] if count else b"")

    def claim(self, keys: list[bytes]) -> list[int]:
        blocks = self.pool.claim(keys)
        for key in keys:
            if not is_public(key):  # it may be about to write there
                self.pool.withdraw(key)
        return blocks

    def publish(self, sequence: Sequence, computed: int) -> None:
        """What the sequence has completed on its way to that many tokens."""
        size = self.block_size
        for index in range(sequence.computed // size, computed // size):
            keys = self._keys(sequence)
            if sequence.exact and self.pool.publish(sequence.blocks[index], keys[index]):
                self.journal.stored(KV_GROUP, keys, sequence.tokens, index, sequence.namespace.salt)
        if self.states:
            self.states.advance(sequence, computed)

    def watermark(self, blocks: list[int]) -> int:
        """How many positions of those blocks, from the first, their deferred pages hold."""
        size, watermarks = self.block_size, self.pool.watermarks
        for index, block in enumerate(blocks):
            if watermarks[block] < size:
                return index * size + watermarks[block]
        return len(blocks) * size

    def raise_watermark(self, blocks: list[int], filled: Span) -> None:
        """Notes that deferred pages hold those positions. Any beyond a gap do not count."""
        size, watermarks = self.block_size, self.pool.watermarks
        for index in range(filled.start // size, blocks_for(filled.stop, size)):
            block, first = blocks[index], index * size
            if filled.start <= first + watermarks[block] < filled.stop:
                watermarks[block] = min(filled.stop - first, size)

    def park(self, sequence: Sequence) -> None:
        """For just before it releases its blocks."""
        sequence.parked_at = stop = sequence.computed
        if not stop:
            return
        keys = self._chain(sequence, stop)
        keys = keys if sequence.exact else list(map(lossy_key, keys))
        for block, key in zip(sequence.blocks, keys, strict=False):
            if not is_public(key):
                self.pool.publish(block, key)
        if self.states:
            self.states.park(sequence, keys[-1])

    @contextmanager
    def lend(self, sequence: Sequence, first: int) -> Iterator[Loan | None]:
        """Holds what is cached of it from `first` on. None if there is nothing, or no room."""
        match, size = self.look_up(sequence), self.block_size
        wanted = [match.keys[first // size : blocks_for(match.usable, size)], [match.state_key]]
        claims = list(zip(self.pools, wanted, strict=False))
        if match.usable <= first or any(pool.available(keys) < 0 for pool, keys in claims):
            yield None
            return
        held = [pool.claim(keys) for pool, keys in claims]
        try:
            slots = held[1] if self.states else []
            watermark = first // size * size + self.watermark(held[0])
            yield Loan(match.usable, held[0], slots, match.exact, watermark)
        finally:
            for pool, blocks in zip(self.pools, held, strict=True):
                pool.release(blocks)

    def _find_parked(self, sequence: Sequence) -> Match | None:
        stop, chain = sequence.parked_at, self._chain(sequence, sequence.parked_at)
        keys = [key if key in self.pool else lossy_key(key) for key in chain]
        if not all(key in self.pool for key in keys):
            return None
        if any(self.pool.is_held(key) for key in keys if not is_public(key)):
            return None  # it is being lent
        if self.states is None:
            return Match(keys, stop, stop, exact=keys == chain)
        for key in (chain[-1], lossy_key(chain[-1])):
            if key in self.states.pool:
                return Match(keys, stop, stop, key, exact=keys == chain and key == chain[-1])
        return None

    def _chain(self, sequence: Sequence, stop: int) -> list[bytes]:
        """The keys of the blocks that hold that many tokens."""
        full, rest = divmod(stop, self.block_size)
        keys = self._keys(sequence)[:full]
        if rest:
            parent = keys[-1] if keys else sequence.namespace.root
            keys.append(tail_key(parent, sequence.tokens[stop - rest : stop]))
        return keys

    def _keys(self, sequence: Sequence) -> list[bytes]:
        root = b"" if sequence.keys else sequence.namespace.root
        extend_keys(sequence.keys, sequence.tokens, self.block_size, root)
        return sequence.keys

    def _pool(self, group: int, total: int, host_total: int) -> BlockPool:
        def copy(way: Way, source: int, target: int) -> None:
            self._copies.append(Copy(group == CHECKPOINT_GROUP, way, source, target))

        return BlockPool(total, partial(self.journal.removed, group), host_total, copy)
