"""What a sequence holds in the cache, finds there and leaves there, over all the cache groups.

A sequence can start from a prefix only if every group can serve it. Group 0 keeps all tokens.

A sequence that gives up its blocks before its end is *parked*: its partly filled blocks and its
recurrent state are left in the cache too. They can be evicted like anything else, but while they
last, it goes on from exactly where it stopped: on this worker, or on one that borrows them.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from splitserve.common.base.spans import Span
from splitserve.common.cache.events import KVEventJournal
from splitserve.common.cache.extent import Extent
from splitserve.common.cache.keys import extend_keys, lossy_key, tail_key
from splitserve.common.cache.layout import blocks_for
from splitserve.common.cache.pool import BlockPool, Copy
from splitserve.common.scheduler.groups import GROUP_KINDS
from splitserve.common.scheduler.groups.base import Need, Start, StepLimits
from splitserve.common.scheduler.groups.recurrent import RecurrentGroup
from splitserve.common.scheduler.sequence import Sequence, State
from splitserve.common.spec.retention import Retention


class GroupSize(NamedTuple):
    retention: Retention
    blocks: int
    host_blocks: int = 0


class Match(NamedTuple):
    keys: list[list[bytes]]  # by group: those under which it has the sequence's first blocks
    stored: int  # the tokens in those
    usable: int  # how many of them it could go on from
    exact: bool = True


class Admission(NamedTuple):
    start: Start
    needs: list[Need]  # by group


class Loan(NamedTuple):
    stop: int
    extents: list[Extent]  # by group
    exact: bool


class CacheManager:
    def __init__(self, sizes: list[GroupSize], limits: StepLimits) -> None:
        self.block_size = limits.block_size
        self.keeps_runs_whole = bool(limits.longest_run)
        self.retentions = [size.retention for size in sizes]
        self.journal = KVEventJournal(self.block_size, [r.kind for r in self.retentions])
        self.pools = [
            BlockPool(size.blocks, partial(self.journal.removed, group), size.host_blocks, group)
            for group, size in enumerate(sizes)
        ]
        self.groups = [
            GROUP_KINDS[retention.kind](retention, pool, limits, self.journal)
            for retention, pool in zip(self.retentions, self.pools, strict=True)
        ]
        self.longest_request = min(group.longest_request for group in self.groups)
        self.longest_chunk = min(group.longest_chunk for group in self.groups)
        self._table_pools = [group.pool for group in self.groups if group.retention.paged]
        # A chunk names the slots of one group at most, and that one must hear of every step.
        self.slots = next((g for g in self.groups if isinstance(g, RecurrentGroup)), None)
        assert len(self._table_pools) + bool(self.slots) == len(self.groups)

    def take_copies(self) -> list[Copy]:
        """Every rank must make them, in order, before its next step or transfer."""
        copies: list[Copy] = []
        for pool in self.pools:
            copies += pool.copies
            pool.copies.clear()
        return copies

    def look_up(self, sequence: Sequence) -> Match:
        if sequence.cache.parked_at and (parked := self._find_parked(sequence)):
            return parked
        size = self.block_size
        # The last token is always computed, since its logits are not cached.
        keys = self._keys(sequence)[: (len(sequence.tokens) - 1) // size]
        keys = list(itertools.takewhile(self.pools[0].__contains__, keys))
        # Nor are those of the tokens that it has yet to score.
        count = len(sequence.output.scores) // size if sequence.is_scoring else len(keys)
        count, others = min(count, len(keys)), self.groups[1:]
        while others and (hit := min(group.longest_hit(keys, count) for group in others)) < count:
            count = hit
        return Match([keys] * len(self.groups), len(keys) * size, count * size)

    def plan(self, sequence: Sequence, match: Match, state: State) -> Admission:
        """What it takes to admit the sequence in that state."""
        position, by_handoff = match.usable, state is State.RECEIVING
        if by_handoff:  # which brings what only the end needs, so more of the cache is of use
            count = len(match.keys[0])
            for group in self.groups:
                count = group.handoff_hit(sequence, match.keys[0], count)
            position = count * self.block_size
        start = Start(position, match.stored, by_handoff, state is State.BORROWING)
        return Admission(start, [g.need(sequence, match.keys[g.index], start) for g in self.groups])

    def has_room(self, admission: Admission, leaving: list[Sequence], growing: int) -> bool:
        """Once those have left, and while that many others may want another block."""
        return all(g.has_room(admission.needs[g.index], leaving, growing) for g in self.groups)

    def shared_tokens(self, admission: Admission) -> int:
        """Those of its hit that others hold already, and that so take no more room."""
        return sum(map(self.pools[0].is_held, admission.needs[0].hits)) * self.block_size

    def admit(self, sequence: Sequence, admission: Admission) -> None:
        sequence.cache.tables = tuple([] for _ in self._table_pools)
        for group, need in zip(self.groups, admission.needs, strict=True):
            group.admit(sequence, need, admission.start)
        self._note_room(sequence)

    def fork(self, first: Sequence, sibling: Sequence) -> bool:
        """Lets the sibling go on from the prompt that the first has just computed, if it can."""
        if not (first.cache.tables and all(group.can_fork(first) for group in self.groups)):
            return False
        sibling.cache.tables = tuple([] for _ in self._table_pools)
        for group in self.groups:
            group.fork(first, sibling)
        self._note_room(sibling)
        return True

    def grow(self, sequence: Sequence, stop: int, spare: int = 0) -> bool:
        """Extends a generating sequence's room to `stop`, if that leaves `spare` blocks."""
        count = blocks_for(stop, self.block_size)
        tables = list(zip(self._table_pools, sequence.cache.tables, strict=True))
        for pool, table in tables:
            if len(table) < count and count - len(table) + spare > pool.available():
                return False
        for pool, table in tables:
            table += pool.allocate(count - len(table))
        sequence.cache.room = count * self.block_size
        return True

    def fit_chunk(self, sequence: Sequence, stop: int) -> int:
        """Where a prompt's next chunk must end, if before `stop`. It may take blocks for it."""
        for group in self.groups:
            stop = group.fit_chunk(sequence, stop)
        self._note_room(sequence)
        if self.keeps_runs_whole and (run := sequence.images.run_across(stop)):
            return run.start
        return stop

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Publishes what is complete with that many tokens, and lets go of what is behind."""
        if computed // self.block_size > sequence.computed // self.block_size:
            self._keys(sequence)
            for group in self.groups:
                group.advance(sequence, computed)
        elif self.slots:
            self.slots.advance(sequence, computed)

    def park(self, sequence: Sequence) -> None:
        """For just before it releases its blocks."""
        sequence.cache.parked_at = sequence.computed
        if keys := self._chain(sequence, sequence.computed):
            keys = keys if sequence.cache.exact else list(map(lossy_key, keys))
            for group in self.groups:
                group.park(sequence, keys)

    def release(self, sequence: Sequence) -> None:
        if sequence.cache.tables:
            for group in self.groups:
                group.release(sequence)
            sequence.cache.tables, sequence.cache.room = (), 0

    def export(self, sequence: Sequence, tokens: Span) -> list[Extent]:
        """What a reader of its whole prompt gets of those tokens. They stay until its release."""
        return self._with_watermark([group.export(sequence, tokens) for group in self.groups])

    @contextmanager
    def lend(self, sequence: Sequence, first: int) -> Iterator[Loan | None]:
        """Holds what is cached of it from `first` on. None if there is nothing, or no room."""
        match = self.look_up(sequence)
        tokens = Span(first, match.usable)
        parts = [(g.pool, *g.loan(match.keys[g.index], tokens)) for g in self.groups]
        if not tokens or any(pool.available(keys) < 0 for pool, _, keys in parts):
            yield None
            return
        extents = [Extent(span, pool.claim(keys)) for pool, span, keys in parts]
        with self._releasing(extents):
            yield Loan(match.usable, self._with_watermark(extents), match.exact)

    def receive(
        self, sequence: Sequence, tokens: Span, end: int, offered: list[Extent]
    ) -> list[Extent]:
        """Where to read what it wants of an owner's offer of those tokens, of all until `end`.

        Raises `HandoffError` if it could not go on from `end` with that.
        """
        extents = [g.receive(sequence, tokens, end, offered[g.index]) for g in self.groups]
        self.raise_watermark(sequence.cache.tables[0], tokens & Span(0, offered[0].watermark))
        self._note_room(sequence)
        return extents

    @contextmanager
    def pinned(self, extents: list[Extent]) -> Iterator[None]:
        for pool, extent in zip(self.pools, extents, strict=True):
            pool.hold(extent.blocks)
        with self._releasing(extents):
            yield

    def watermark(self, blocks: list[int]) -> int:
        """How many positions of those blocks of group 0, from the first, deferred pages hold."""
        size, watermarks = self.block_size, self.pools[0].watermarks
        for index, block in enumerate(blocks):
            if watermarks[block] < size:
                return index * size + watermarks[block]
        return len(blocks) * size

    def raise_watermark(self, blocks: list[int], filled: Span) -> None:
        """Notes that deferred pages hold those positions. Any beyond a gap do not count."""
        size, watermarks = self.block_size, self.pools[0].watermarks
        for index in range(filled.start // size, blocks_for(filled.stop, size)):
            block, first = blocks[index], index * size
            if filled.start <= first + watermarks[block] < filled.stop:
                watermarks[block] = min(filled.stop - first, size)

    def _with_watermark(self, extents: list[Extent]) -> list[Extent]:
        first, *others = extents
        start = first.tokens.start // self.block_size * self.block_size
        return [replace(first, watermark=start + self.watermark(first.blocks)), *others]

    @contextmanager
    def _releasing(self, extents: list[Extent]) -> Iterator[None]:
        try:
            yield
        finally:
            for pool, extent in zip(self.pools, extents, strict=True):
                pool.release(extent.blocks)

    def _note_room(self, sequence: Sequence) -> None:
        sequence.cache.room = min(map(len, sequence.cache.tables)) * self.block_size

    def _find_parked(self, sequence: Sequence) -> Match | None:
        stop, chain = sequence.cache.parked_at, self._chain(sequence, sequence.cache.parked_at)
        found = [keys for group in self.groups if (keys := group.find_parked(chain, stop))]
        if len(found) < len(self.groups):
            return None
        return Match(found, stop, stop, exact=all(keys == chain for keys in found))

    def _chain(self, sequence: Sequence, stop: int) -> list[bytes]:
        """The keys of the blocks that hold that many tokens."""
        full, rest = divmod(stop, self.block_size)
        keys = self._keys(sequence)[:full]
        if rest:
            parent = keys[-1] if keys else sequence.request.namespace.root
            tail = sequence.tokens[stop - rest : stop]
            keys.append(tail_key(parent, tail, stop - rest, sequence.images.digests))
        return keys

    def _keys(self, sequence: Sequence) -> list[bytes]:
        root = b"" if sequence.cache.keys else sequence.request.namespace.root
        images = sequence.images.digests
        extend_keys(sequence.cache.keys, sequence.tokens, self.block_size, root, images)
        return sequence.cache.keys
