"""Pairs an owner's pools with a reader's, one cache group at a time. It knows no kind of state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec

from splitserve.common.base.dtypes import DTYPES
from splitserve.common.base.errors import HandoffError
from splitserve.common.base.spans import Span
from splitserve.common.cache.extent import Extent
from splitserve.common.cache.layout import CacheLayout, PoolLayout, blocks_for
from splitserve.common.transfer.planner import check_readable


@dataclass(frozen=True, slots=True)
class BlockMapping:
    """A token range of one pool, and the blocks that cover it on each side."""

    pool: str
    tokens: Span
    source_blocks: list[int]
    target_blocks: list[int]


class _Pair(NamedTuple):
    group: int
    block_size: int  # the owner's
    block_bytes: int  # what all the reader's ranks read of one such block


class PoolPairing:
    def __init__(
        self,
        sources: Sequence[Mapping[str, PoolLayout]],
        targets: Sequence[CacheLayout],
        with_deferred: bool,
    ) -> None:
        """Each side is given by rank. Deferred pools are of use only with the same drafter."""
        self.is_exact = True  # no pool that the output depends on comes in a narrower dtype
        self._groups = len(targets[0])
        self._with_deferred = with_deferred
        self._pairs: dict[str, _Pair] = {}
        for index, group in enumerate(targets[0]):
            for name, pool in group.pools.items():
                if name in group.deferred and not with_deferred:
                    continue
                if not all(name in rank for rank in sources):
                    raise HandoffError(f"the owner has no pool {name!r}")
                check_readable([rank[name] for rank in sources], pool)
                size, dtype = sources[0][name].block_size, sources[0][name].dtype
                parts = (rank[index].pools[name] for rank in targets)
                read = sum(replace(p, block_size=size, dtype=dtype).block_bytes for p in parts)
                self._pairs[name] = _Pair(index, size, read)
                if name not in group.deferred:
                    self.is_exact &= DTYPES[dtype].precision >= DTYPES[pool.dtype].precision

    def accept(self, offered: list[Extent]) -> list[Extent]:
        """An owner's extents as they can be relied on. Raises if they contradict its layout."""
        if len(offered) != self._groups:
            raise HandoffError(f"the owner has {len(offered)} cache groups, not {self._groups}")
        for group, size, _ in self._pairs.values():
            tokens, count = offered[group].tokens, len(offered[group].blocks)
            if tokens and count != blocks_for(tokens.stop, size) - tokens.start // size:
                raise HandoffError(f"the owner announced {count} blocks for {tokens}")
        if self._with_deferred:
            return offered
        return [msgspec.structs.replace(extent, watermark=0) for extent in offered]

    def mappings(self, offered: list[Extent], reserved: list[Extent]) -> list[BlockMapping]:
        """What to read, given the part of each offer that the reader has blocks for."""
        return [
            BlockMapping(name, tokens, offered[group].cut(tokens, size), reserved[group].blocks)
            for name, (group, size, _) in self._pairs.items()
            if (tokens := reserved[group].tokens)
        ]

    def total_bytes(self, mappings: list[BlockMapping]) -> int:
        return sum(len(m.source_blocks) * self._pairs[m.pool].block_bytes for m in mappings)
