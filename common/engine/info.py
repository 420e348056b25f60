"""What others may know of an engine."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from splitserve.common.cache.layout import CacheLayout, block_bytes, slot_bytes
from splitserve.common.cache.pool import BlockPool
from splitserve.common.checkpoint.identity import Identity
from splitserve.common.sampling.grammar import Vocabulary
from splitserve.common.sampling.params import Limits
from splitserve.common.scheduler.draft_counts import DraftCounts
from splitserve.common.scheduler.scheduler import SchedulerConfig


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """It stays the same for as long as the engine runs."""

    config: SchedulerConfig
    vocabulary: Vocabulary
    layouts: list[CacheLayout]  # of every rank of a replica
    limits: Limits
    identity: Identity
    numerics: str  # engines that agree on this give bit-identical results
    drafter_fingerprint: bytes = b""  # engines that agree on this can use each other's draft pages

    @property
    def block_bytes(self) -> int:
        """Over all the ranks of a replica, as is `slot_bytes`."""
        return sum(map(block_bytes, self.layouts))

    @property
    def slot_bytes(self) -> int:
        return sum(map(slot_bytes, self.layouts))


class PoolStats(NamedTuple):
    total: int = 0
    held: int = 0
    cached: int = 0
    host_total: int = 0
    host_cached: int = 0

    @classmethod
    def of(cls, pool: BlockPool) -> Self:
        host = (pool.host.total, pool.host.cached) if pool.host else ()
        return cls(pool.total, pool.held, pool.cached, *host)


class EngineStats(NamedTuple):
    running: int
    waiting: int
    queued_tokens: int
    pools: list[PoolStats]
    prefill_tokens_per_second: float
    # The rest are totals since the start.
    steps: int
    step_seconds: float
    step_tokens: int
    tokens_looked_up: int
    tokens_found: int
    preemptions: int
    rejections: int
    drafts: DraftCounts
