"""What others may know of an engine."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from splitserve.common.cache.layout import CacheLayout, group_bytes
from splitserve.common.cache.pool import BlockPool
from splitserve.common.checkpoint.identity import Identity
from splitserve.common.sampling.grammar import Vocabulary
from splitserve.common.sampling.params import NO_ROUTES, Limits, Routes
from splitserve.common.scheduler.scheduler import SchedulerConfig, Totals


@dataclass(slots=True)
class EngineInfo:
    """Only its `identity` ever changes, with the weights, while the engine has no request."""

    config: SchedulerConfig
    vocabulary: Vocabulary
    layouts: list[CacheLayout]  # of every rank of a replica
    kv_dtype: str
    limits: Limits
    identity: Identity
    numerics: str  # engines that agree on this give bit-identical results
    adapter_slots: int = 0
    routes: Routes = NO_ROUTES
    image_token_bytes: int = 0  # of one token's features. 0 if it takes no images
    drafter_fingerprint: bytes = b""  # engines that agree on this can use each other's draft pages

    @property
    def group_bytes(self) -> list[int]:
        """Of one block of each cache group, over all the ranks of a replica."""
        return group_bytes(self.layouts)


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


@dataclass(kw_only=True)
class EngineStats(Totals):
    running: int
    waiting: int
    generating: int
    queued_tokens: int
    pools: list[PoolStats]  # by cache group
    prefill_tokens_per_second: float
