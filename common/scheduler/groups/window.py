"""Keeps the tokens that a sliding window still sees, and frees the blocks behind them.

A table keeps its length, and its entries behind the window go stale. A sequence holds the window
of its latest block boundary, so that whoever gets its state can also cache a place to start from.

A long prompt has a quota of blocks, and takes new ones as it lets go of old ones. Those that it
shares do not become free, so admission leaves room for the rest of every prompt's quota. A prompt
can thus wait only for sequences that generate and for loans, and both come to an end.
"""

import itertools
from dataclasses import dataclass, replace

from splitserve.common.base.errors import HandoffError
from splitserve.common.base.spans import Span
from splitserve.common.cache.events import KVEventJournal
from splitserve.common.cache.extent import Extent
from splitserve.common.cache.layout import blocks_for
from splitserve.common.cache.pool import BlockPool
from splitserve.common.scheduler.groups.base import UNLIMITED, Need, Start, StepLimits
from splitserve.common.scheduler.groups.full import FullGroup
from splitserve.common.scheduler.sequence import Sequence
from splitserve.common.spec.retention import Retention

_LEAST_SHARE_OF_A_STEP = 16  # however narrow the window, a chunk may have one token in so many


@dataclass(slots=True)
class _Window:
    first: int  # the index of the oldest block that is held
    restarts: set[int]  # the block boundaries that later requests are likely to start from
    filled_from: int = 0  # a transfer from blocks of another size left the positions before empty


class WindowGroup(FullGroup):
    def __init__(
        self, retention: Retention, pool: BlockPool, limits: StepLimits, journal: KVEventJournal
    ) -> None:
        super().__init__(retention, pool, limits, journal)
        self._windows: dict[Sequence, _Window] = {}
        self._reach = blocks_for(retention.lookback or 0, self._block_size)
        self._quota = min(self.blocks_per_request(retention, limits), pool.total)

    @classmethod
    def blocks_per_request(cls, retention: Retention, limits: StepLimits) -> int:
        """The window and the chunks in flight, which are cut to keep it under two windows."""
        lookback, (size, tokens, depth, run) = retention.lookback or 0, limits
        run += size * bool(run)  # as it may begin anywhere in a block
        least, most = (
            blocks_for(lookback, size) + depth * blocks_for(max(chunk, run), size) + 1
            for chunk in (blocks_for(tokens, _LEAST_SHARE_OF_A_STEP), tokens)
        )
        return min(max(least, (2 * lookback + 1) // size), most)

    @property
    def longest_request(self) -> int:
        needed = self._reach + 1 + blocks_for(self._limits.longest_run, self._block_size)
        return UNLIMITED if self._quota > needed else super().longest_request

    @property
    def longest_chunk(self) -> int:
        ahead = (self._quota - self._reach) * self._block_size
        longest = max(blocks_for(ahead, self._limits.depth), self._limits.longest_run)
        return longest if ahead > self._block_size else UNLIMITED

    def needed_blocks(self, stop: int) -> Span:
        size = self._block_size
        return Span(super().needed_blocks(stop // size * size).start, blocks_for(stop, size))

    def handoff_hit(self, sequence: Sequence, keys: list[bytes], count: int) -> int:
        first = self._first_kept(sequence, len(sequence.tokens))
        cached = itertools.takewhile(self.pool.__contains__, keys[first:count])
        return min(count, first + len(list(cached)))

    def need(self, sequence: Sequence, keys: list[bytes], start: Start) -> Need:
        first, whole = self._first_at(sequence, start), self._blocks_of(sequence)
        hits = keys[first : blocks_for(start.position, self._block_size)]
        stop = min(whole, first + self._quota)
        shared = sum(map(self.pool.is_held, hits))
        return Need(hits, stop - first - len(hits), min(whole - stop, shared))

    def has_room(self, need: Need, leaving: list[Sequence], growing: int) -> bool:
        owed = need.later
        for other in self._windows.keys() - leaving:
            if (missing := self._blocks_of(other) - len(other.cache.tables[self.index])) > 0:
                own = self.pool.freed_by(self.held(other), need.hits)
                owed += min(missing, max(0, self._quota - own))
        return super().has_room(need._replace(later=owed), leaving, growing)

    def admit(self, sequence: Sequence, need: Need, start: Start) -> None:
        request = sequence.request
        positions = start.position, start.seen, request.restart_position, request.images_end
        self._windows[sequence] = _Window(0, {at // self._block_size for at in positions})
        self._slide(sequence, self._first_at(sequence, start))
        super().admit(sequence, need, start)

    def fork(self, first: Sequence, sibling: Sequence) -> None:
        self._windows[sibling] = replace(self._windows[first])
        super().fork(first, sibling)

    def held(self, sequence: Sequence) -> list[int]:
        return sequence.cache.tables[self.index][self._windows[sequence].first :]

    def fit_chunk(self, sequence: Sequence, stop: int) -> int:
        room = self._refill(sequence)
        if room >= len(sequence.tokens):
            return stop
        return min(stop, room, sequence.scheduled + self.longest_chunk)

    def advance(self, sequence: Sequence, computed: int) -> None:
        super().advance(sequence, computed)
        self._slide(sequence, self._first_kept(sequence, computed))

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        del self._windows[sequence]

    def export(self, sequence: Sequence, tokens: Span) -> Extent:
        end = len(sequence.tokens)
        start = self._first_kept(sequence, end) * self._block_size
        kept = Span(max(start, self._windows[sequence].filled_from), end)
        return self._extent(sequence, tokens & kept)

    def receive(self, sequence: Sequence, tokens: Span, end: int, offered: Extent) -> Extent:
        self._slide(sequence, first := self._first_kept(sequence, end))
        if self._refill(sequence) < end:
            raise HandoffError("there is no room for the window")
        wanted = tokens & Span(first * self._block_size, end)
        start = offered.tokens.start if offered.tokens.stop >= tokens.stop else tokens.stop
        if (needed := tokens & self.retention.needed(end)) and start > needed.start:
            raise HandoffError(f"the owner offered the tokens {offered.tokens} for {needed}")
        if wanted and start > wanted.start:
            self._windows[sequence].filled_from = min(start, tokens.stop)
        return self._extent(sequence, wanted & Span(start, end))

    def _slide(self, sequence: Sequence, first: int) -> None:
        window, table = self._windows[sequence], sequence.cache.tables[self.index]
        for index in range(window.first, min(first, len(table))):
            # Or one long prompt would push every other conversation's window out of the cache.
            is_useful = any(0 < boundary - index <= self._reach for boundary in window.restarts)
            self.pool.release([table[index]], evict_first=not is_useful)
        table += [0] * (first - len(table))
        window.first = max(window.first, first)

    def _refill(self, sequence: Sequence) -> int:
        """Takes what it can of its quota. Returns the position at which its blocks end."""
        table = sequence.cache.tables[self.index]
        stop = min(self._blocks_of(sequence), self._windows[sequence].first + self._quota)
        table += self.pool.allocate(min(stop - len(table), self.pool.available()))
        return len(table) * self._block_size

    def _first_at(self, sequence: Sequence, start: Start) -> int:
        position = len(sequence.tokens) if start.by_handoff else start.position
        return self._first_kept(sequence, position)

    def _first_kept(self, sequence: Sequence, computed: int) -> int:
        """The last token is computed again by whoever finds the rest, so it marks no boundary."""
        return self.needed_blocks(min(computed, len(sequence.tokens) - 1)).start

    def _first_whole_block(self, sequence: Sequence) -> int:
        window = self._windows[sequence]
        return max(window.first, blocks_for(window.filled_from, self._block_size))

    def _blocks_of(self, sequence: Sequence) -> int:
        return blocks_for(len(sequence.tokens), self._block_size)
