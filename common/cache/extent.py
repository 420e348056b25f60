"""The part of a sequence's state that one cache group lends, or takes in."""

from msgspec import Struct

from splitserve.common.base.spans import Span
from splitserve.common.cache.layout import blocks_covering


class Extent(Struct, frozen=True):
    """Those blocks hold those positions. State slots count as blocks of one token, from 0."""

    tokens: Span = Span(0, 0)
    blocks: list[int] = []  # from the one that holds the first position
    watermark: int = 0  # the position up to which the deferred pools are filled

    def cut(self, tokens: Span, block_size: int) -> list[int]:
        """The blocks that hold a part of its positions."""
        part, first = blocks_covering(tokens, block_size), self.tokens.start // block_size
        return self.blocks[part.start - first : part.stop - first]
