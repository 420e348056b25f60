"""Keeps every token. A sequence gets blocks for all its tokens when it is admitted."""

from splitserve.common.base.errors import HandoffError
from splitserve.common.base.spans import Span
from splitserve.common.cache.extent import Extent
from splitserve.common.cache.keys import is_public
from splitserve.common.cache.layout import blocks_covering, blocks_for
from splitserve.common.scheduler.groups.base import CacheGroup, Need, Start
from splitserve.common.scheduler.sequence import Sequence


class FullGroup(CacheGroup):
    @property
    def longest_request(self) -> int:
        return self.pool.total * self._block_size

    def need(self, sequence: Sequence, keys: list[bytes], start: Start) -> Need:
        hits = keys[: blocks_for(start.position, self._block_size)]
        return Need(hits, blocks_for(len(sequence.tokens), self._block_size) - len(hits))

    def admit(self, sequence: Sequence, need: Need, start: Start) -> None:
        blocks = self._claim(need.hits) + self.pool.allocate(need.blocks)
        sequence.cache.tables[self.index].extend(blocks)

    def fork(self, first: Sequence, sibling: Sequence) -> None:
        """They share the full blocks."""
        full, rest = divmod(first.prompt_length, self._block_size)
        theirs, table = first.cache.tables[self.index], sibling.cache.tables[self.index]
        table += theirs[:full]
        self.pool.hold(self.held(sibling))
        if rest:
            table.append(self.pool.duplicate(theirs[full]))

    def held(self, sequence: Sequence) -> list[int]:
        return sequence.cache.tables[self.index]

    def advance(self, sequence: Sequence, computed: int) -> None:
        size, table = self._block_size, sequence.cache.tables[self.index]
        if sequence.cache.exact:
            first = max(sequence.computed // size, self._first_whole_block(sequence))
            for index in range(first, computed // size):
                self._publish(sequence, table[index], index)

    def park(self, sequence: Sequence, keys: list[bytes]) -> None:
        for index in range(self._first_whole_block(sequence), len(keys)):
            if not is_public(keys[index]):
                self.pool.publish(sequence.cache.tables[self.index][index], keys[index])

    def export(self, sequence: Sequence, tokens: Span) -> Extent:
        return self._extent(sequence, tokens)

    def loan(self, keys: list[bytes], tokens: Span) -> tuple[Span, list[bytes]]:
        tokens &= self.needed_blocks(tokens.stop) * self._block_size
        return tokens, keys[blocks_covering(tokens, self._block_size)]

    def receive(self, sequence: Sequence, tokens: Span, end: int, offered: Extent) -> Extent:
        if offered.tokens & tokens != tokens:
            raise HandoffError(f"the owner offered the tokens {offered.tokens} for {tokens}")
        return self._extent(sequence, tokens)

    def _extent(self, sequence: Sequence, tokens: Span) -> Extent:
        part = blocks_covering(tokens, self._block_size)
        return Extent(tokens, sequence.cache.tables[self.index][part]) if tokens else Extent()

    def _first_whole_block(self, sequence: Sequence) -> int:
        """Of those that it holds."""
        return 0
