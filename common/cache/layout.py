"""Which part of a model's state a pool holds, and where each byte of it lies."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from splitserve.common.base.dtypes import DTYPES
from splitserve.common.base.spans import Span
from splitserve.common.spec.model import ModelSpec
from splitserve.common.spec.retention import Retention
from splitserve.common.spec.topology import Partition

SCALE_BYTES = 4
# Of a buffer that takes pages on their way into another layout. A smaller one might stay in a
# CPU's cache, but the fixed cost of filling and emptying it, in Python, outweighs that.
STAGING_BYTES = 32 << 20


@dataclass(frozen=True, slots=True)
class PoolLayout:
    """An array of pages, [block][head][layer][plane]. Planes are such as keys and values.

    With a head's layers side by side, a block, or any heads of it, is one read. A page is
    [entry][width], followed in a scaled dtype by one scale for each entry.

    An entry stands for one token, or in a compressed pool for a run of them. It then lies in the
    block of the run's last token, and so depends on no token after its block.
    """

    layers: Span
    heads: Span
    block_size: int  # in tokens
    width: int
    dtype: str
    planes: int = 2
    tokens_per_entry: int = 1

    @property
    def page_entries(self) -> int:
        return blocks_for(self.block_size, self.tokens_per_entry)

    @property
    def element_bytes(self) -> int:
        """Of a page, without its scales."""
        return self.page_entries * self.width * DTYPES[self.dtype].bytes

    @property
    def page_bytes(self) -> int:
        if DTYPES[self.dtype].is_scaled:
            return (blocks_for(self.element_bytes, SCALE_BYTES) + self.page_entries) * SCALE_BYTES
        return self.element_bytes

    @property
    def layer_bytes(self) -> int:
        """Of one head in one block."""
        return self.planes * self.page_bytes

    @property
    def block_bytes(self) -> int:
        return len(self.heads) * len(self.layers) * self.layer_bytes

    def entry_ends(self, tokens: Span) -> NDArray[np.int32]:
        """Those of the positions at which an entry ends."""
        run = self.tokens_per_entry
        return np.arange(tokens.start + (-1 - tokens.start) % run, tokens.stop, run, dtype=np.int32)

    def slots(self, blocks: Sequence[int], tokens: Span) -> NDArray[np.int32]:
        """Of the entries that end in those tokens, as `copy_tokens` takes them.

        The blocks begin with the one that holds the first token.
        """
        size, run = self.block_size, self.tokens_per_entry
        at = self.entry_ends(tokens) - tokens.start // size * size
        table = np.array(blocks[: len(tokens) // size + 2], np.int32)
        slots: NDArray[np.int32] = table[at // size] * self.page_entries + at % size // run
        return slots


@dataclass(frozen=True, slots=True)
class GroupLayout:
    """The pools of one cache group. Each has its own shape, and a block has a part in each."""

    retention: Retention
    block_size: int  # a state slot is a block of one token
    pools: dict[str, PoolLayout]  # no two groups have the same name for one
    deferred: frozenset[str] = frozenset()  # a drafter's, which may be filled later or never

    @property
    def block_bytes(self) -> int:
        return sum(pool.block_bytes for pool in self.pools.values())


# One rank's part of each cache group. Every rank has every pool, if only with no layers.
CacheLayout = list[GroupLayout]


def cache_layout(
    model: ModelSpec, partition: Partition, block_size: int, dtype: str
) -> CacheLayout:
    """A pool numbers only the layers that keep their state in it."""
    own = partition.layers(model)
    groups = {r: GroupLayout(r, block_size if r.paged else 1, {}) for r in model.retentions}
    for (name, state), pool in model.pools.items():
        keeps = [layer.states.get(name) == state for layer in model.layers]
        heads, head_groups = partition.heads(state.heads, state.groups)
        groups[state.retention].pools[pool] = PoolLayout(
            layers=Span(sum(keeps[: own.start]), sum(keeps[: own.stop])),
            heads=(head_groups if state.per_group else heads).span,
            block_size=groups[state.retention].block_size,
            width=state.width,
            dtype=dtype if state.retention.paged and not state.exact else "float32",
            planes=state.planes,
            tokens_per_entry=state.tokens_per_entry,
        )
    return list(groups.values())


def pools_of(layout: CacheLayout) -> dict[str, PoolLayout]:
    return {name: pool for group in layout for name, pool in group.pools.items()}


def group_bytes(layouts: list[CacheLayout]) -> list[int]:
    """Of one block of each group, over those ranks."""
    return [sum(part.block_bytes for part in parts) for parts in zip(*layouts, strict=True)]


def blocks_covering(tokens: Span, block_size: int) -> slice:
    """The entries of a block table that hold those positions."""
    return slice(tokens.start // block_size, blocks_for(tokens.stop, block_size))


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)
