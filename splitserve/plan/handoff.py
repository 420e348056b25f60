"""Who reads what in a handoff, as the planner has it."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from splitserve.common.base.spans import Span
from splitserve.common.cache.layout import CacheLayout, PoolLayout, blocks_covering
from splitserve.common.transfer.planner import Read, plan_pull


@dataclass(slots=True)
class Traffic:
    """Of one state, from one source rank to one target rank."""

    heads: set[int] = field(default_factory=set)
    layers: set[int] = field(default_factory=set)
    bytes: int = 0
    fewest_descriptors: int = 0
    most_descriptors: int = 0


class Pair(NamedTuple):
    state: str
    target_rank: int
    source_rank: int


class Handoff:
    def __init__(self, sources: list[CacheLayout], targets: list[CacheLayout], tokens: int) -> None:
        self.traffic: defaultdict[Pair, Traffic] = defaultdict(Traffic)
        # What each target rank took to plan all its pools, with consecutive and scattered blocks.
        self.seconds: list[tuple[float, float]] = []
        for rank, target in enumerate(targets):
            consecutive, reads = _plan(sources, target, rank, tokens, spacing=1)
            for name, read in reads:
                one = self.traffic[Pair(name, rank, read.rank)]
                one.heads.update(read.heads)
                one.layers.update(read.layers)
                one.bytes += read.ranges.total_bytes
                one.fewest_descriptors += len(read.ranges.lengths)
            scattered, reads = _plan(sources, target, rank, tokens, spacing=2)
            for name, read in reads:
                self.traffic[Pair(name, rank, read.rank)].most_descriptors += len(
                    read.ranges.lengths
                )
            self.seconds.append((consecutive, scattered))


def _plan(
    sources: list[CacheLayout], target: CacheLayout, rank: int, prompt_tokens: int, spacing: int
) -> tuple[float, Iterable[tuple[str, Read]]]:
    """The seconds that it took, and each read with its pool."""

    def blocks(layout: PoolLayout, tokens: Span) -> list[int]:
        covering = blocks_covering(tokens, layout.block_size)
        return list(range(0, spacing * (covering.stop - covering.start), spacing))

    seconds, plans = 0.0, {}
    for index, group in enumerate(target):
        tokens = group.retention.needed(prompt_tokens) if group.retention.paged else Span(0, 1)
        for name, pool in group.pools.items() if tokens else ():
            origins = [source[index].pools[name] for source in sources]
            theirs, ours = blocks(origins[0], tokens), blocks(pool, tokens)
            started = time.perf_counter()
            plans[name] = plan_pull(origins, theirs, pool, ours, tokens, rank)
            seconds += time.perf_counter() - started
    return seconds, ((name, read) for name in plans for one in plans[name] for read in one.reads)
