"""What the cache manager asks of every cache group."""

import sys
from abc import ABC, abstractmethod
from typing import NamedTuple

from splitserve.common.base.spans import Span
from splitserve.common.cache.events import KVEventJournal
from splitserve.common.cache.extent import Extent
from splitserve.common.cache.keys import is_public, lossy_key
from splitserve.common.cache.layout import blocks_for
from splitserve.common.cache.pool import BlockPool
from splitserve.common.scheduler.sequence import Sequence
from splitserve.common.spec.retention import Retention

UNLIMITED = sys.maxsize


class StepLimits(NamedTuple):
    block_size: int
    tokens: int  # in a step
    depth: int = 1  # steps in flight
    longest_run: int = 0  # of an image's tokens, if a chunk must not cut one


class Start(NamedTuple):
    """Where a sequence that is being admitted begins."""

    position: int
    seen: int  # so many of its tokens have been computed here before, whatever is left of them
    by_handoff: bool = False  # all the rest will come from another worker
    by_loan: bool = False  # or some of it


class Need(NamedTuple):
    hits: list[bytes]  # the keys of the cached blocks that it will hold
    blocks: int  # new ones
    later: int = 0  # and those that it must be sure to get as it goes


class CacheGroup(ABC):
    """Decides who holds the blocks of one pool. `keys` always name a sequence's blocks in order."""

    def __init__(
        self, retention: Retention, pool: BlockPool, limits: StepLimits, journal: KVEventJournal
    ) -> None:
        self.index = pool.group
        self.retention = retention
        self.pool = pool
        self._limits = limits
        self._block_size = limits.block_size
        self._journal = journal

    @classmethod
    def blocks_per_request(cls, retention: Retention, limits: StepLimits) -> int:
        """What to size the pool for, however long requests are."""
        return UNLIMITED

    @property
    def longest_request(self) -> int:
        """That fits in the pool, in tokens."""
        return UNLIMITED

    @property
    def longest_chunk(self) -> int:
        """Of a prompt that lacks blocks for all its tokens."""
        return UNLIMITED

    def needed_blocks(self, stop: int) -> Span:
        """Those under whose keys it finds what it needs to go on after `stop` tokens."""
        size = self._block_size
        return Span(self.retention.needed(stop).start // size, blocks_for(stop, size))

    def longest_hit(self, keys: list[bytes], count: int) -> int:
        """The most blocks, up to `count`, that it could go on from."""
        index, first = count, self.needed_blocks(count * self._block_size).start
        while index > first:
            index -= 1
            if keys[index] not in self.pool:
                count, first = index, self.needed_blocks(index * self._block_size).start
        return count

    def find_parked(self, chain: list[bytes], stop: int) -> list[bytes] | None:
        """The keys, exact or lossy, under which it has what a sequence left after `stop` tokens."""
        keys = list(chain)
        for index in self.needed_blocks(stop):
            if (key := keys[index]) not in self.pool:
                keys[index] = key = lossy_key(key)
            # A sequence writes to its own pages again, so not while they are being lent.
            is_lent = self.retention.paged and not is_public(key) and self.pool.is_held(key)
            if is_lent or key not in self.pool:
                return None
        return keys

    def handoff_hit(self, sequence: Sequence, keys: list[bytes], count: int) -> int:
        """How many of those `count` blocks a handoff may leave out."""
        return count

    def has_room(self, need: Need, leaving: list[Sequence], growing: int) -> bool:
        """Once those have left. Each that may grow keeps a block, or it would preempt at once."""
        freed = self.pool.freed_by((b for other in leaving for b in self.held(other)), need.hits)
        spare = growing * self.retention.paged
        return need.blocks + need.later + spare <= self.pool.available(need.hits) + freed

    @abstractmethod
    def need(self, sequence: Sequence, keys: list[bytes], start: Start) -> Need: ...

    @abstractmethod
    def admit(self, sequence: Sequence, need: Need, start: Start) -> None: ...

    def can_fork(self, first: Sequence) -> bool:
        return self.pool.available() > 0

    @abstractmethod
    def fork(self, first: Sequence, sibling: Sequence) -> None:
        """Lets the sibling go on from the prompt that the first has just computed."""

    @abstractmethod
    def held(self, sequence: Sequence) -> list[int]: ...

    def fit_chunk(self, sequence: Sequence, stop: int) -> int:
        """Where a prompt's next chunk must end, if before `stop`. It may take blocks for it."""
        return stop

    @abstractmethod
    def advance(self, sequence: Sequence, computed: int) -> None:
        """Publishes what is complete with that many tokens, and lets go of what is behind.

        A paged group hears only of the steps that fill a block.
        """

    @abstractmethod
    def park(self, sequence: Sequence, keys: list[bytes]) -> None:
        """Publishes all that it needs to go on from `sequence.computed`."""

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self.held(sequence))

    @abstractmethod
    def export(self, sequence: Sequence, tokens: Span) -> Extent:
        """What a reader of its whole prompt gets of those tokens, which have been computed."""

    @abstractmethod
    def loan(self, keys: list[bytes], tokens: Span) -> tuple[Span, list[bytes]]:
        """The positions and the keys of the extent that takes a reader past those tokens."""

    @abstractmethod
    def receive(self, sequence: Sequence, tokens: Span, end: int, offered: Extent) -> Extent:
        """Where to read the part of the offer that it wants. The transfer goes on until `end`."""

    def _claim(self, keys: list[bytes]) -> list[int]:
        blocks = self.pool.claim(keys)
        for key in keys:
            if not is_public(key):  # it may be about to write there
                self.pool.withdraw(key)
        return blocks

    def _publish(self, sequence: Sequence, block: int, index: int) -> None:
        """Under the key of the sequence's block `index`."""
        keys = sequence.cache.keys
        if self.pool.publish(block, keys[index]):
            salt = sequence.request.namespace.label
            stop, images = (index + 1) * self._journal.block_size, sequence.images.digests
            salt += "".join(digest.hex() for at, digest in images.items() if at < stop)
            self._journal.stored(self.index, keys, sequence.tokens, index, salt)
