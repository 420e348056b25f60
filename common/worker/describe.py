"""Tells routers what a replica serves and how busy it is, and applies their controls."""

import asyncio
from dataclasses import asdict, dataclass

from splitserve.common.base.errors import InvalidRequestError, UnavailableError
from splitserve.common.cache.layout import CacheLayout, group_bytes
from splitserve.common.config.settings import MAX_PROFILE_STEPS
from splitserve.common.disk.tier import DiskTier
from splitserve.common.engine.info import PoolStats
from splitserve.common.engine.loop import EngineLoop
from splitserve.common.engine.residency import Residency
from splitserve.common.rpc.status import Context, errors_as_status
from splitserve.common.transfer.pull import Puller
from splitserve.common.wire.handshake import VERSIONS
from splitserve.common.wire.messages import (
    ADAPTERS,
    FEATURES,
    IMAGES,
    ORDERS,
    ROUTES,
    model_to_proto,
    role_to_proto,
    versions_to_proto,
)
from splitserve.common.worker.event_log import EventLog
from splitserve.common.worker.lifecycle import Lifecycle
from splitserve.common.worker.orders import Orders
from splitserve.common.worker.profiler import Profiler
from splitserve.common.worker.rank import Rank
from splitserve.common.worker.replica import Replica
from splitserve.protos.v1.worker_pb2 import (
    CacheGroup,
    ControlRequest,
    ControlResponse,
    DescribeRequest,
    DescribeResponse,
    MergeCatalogRequest,
    MergeCatalogResponse,
    ProfileRequest,
    ProfileResponse,
    StageWeightsRequest,
    StageWeightsResponse,
    Totals,
    WorkerLayout,
)
from splitserve.protos.v1.worker_pb2_grpc import WorkerServicer


def describe(leader: Rank, events_address: str) -> DescribeResponse:
    """What stays the same for as long as the replica runs."""
    info, settings = leader.engine.info, leader.settings
    config = info.config
    return DescribeResponse(
        id=leader.worker_id,
        dp_rank=leader.mesh.partition.replica,
        first_role=role_to_proto(leader.role),
        pids=leader.pids,
        numerics=info.numerics,
        versions=versions_to_proto(VERSIONS),
        layout=WorkerLayout(
            tp=settings.tp,
            pp=settings.pp,
            dp=settings.dp,
            ep=settings.ep,
            block_size=settings.block_size,
            kv_dtype=info.kv_dtype,
        ),
        events_address=events_address,
        max_requests=config.max_running + config.max_queue,
        max_batch_tokens=config.max_batch_tokens,
        max_running=config.max_running,
        features=[
            *FEATURES,
            ORDERS,
            *[ADAPTERS] * bool(info.adapter_slots),
            *[IMAGES] * bool(info.image_token_bytes),
            *[ROUTES] * bool(info.routes.width),
        ],
    )


def _describe_cache(layouts: list[CacheLayout], pools: list[PoolStats]) -> DescribeResponse:
    groups = [
        CacheGroup(
            **asdict(group.retention),
            block_bytes=size,
            blocks_total=pool.total,
            blocks_held=pool.held,
            blocks_cached=pool.cached,
        )
        for group, size, pool in zip(layouts[0], group_bytes(layouts), pools, strict=True)
    ]
    # A group without layers only indexes prefixes, and counts only if there is no other.
    paged = [p for p, g in zip(pools, groups, strict=True) if g.paged and g.block_bytes]
    blocks = PoolStats(*map(sum, zip(*paged or pools[:1], strict=True)))
    return DescribeResponse(
        groups=groups,
        blocks_total=blocks.total,
        blocks_held=blocks.held,
        blocks_cached=blocks.cached,
        host_blocks_total=blocks.host_total,
        host_blocks_used=blocks.host_cached,
        token_bytes=sum(g.block_bytes for g in groups if g.paged) // layouts[0][0].block_size,
        state_bytes=sum(g.block_bytes for g in groups if not g.paged),
        state_slots_total=sum(g.blocks_total for g in groups if not g.paged),
        state_slots_held=sum(g.blocks_held for g in groups if not g.paged),
    )


@dataclass(frozen=True)
class WorkerService(WorkerServicer):
    _description: DescribeResponse
    _loop: EngineLoop
    _replica: Replica
    _residency: Residency
    _lifecycle: Lifecycle
    _profiler: Profiler
    _puller: Puller
    _events: EventLog
    _orders: Orders
    _disk: DiskTier | None

    async def Control(self, request: ControlRequest, context: Context) -> ControlResponse:
        async with errors_as_status(context):
            if request.worker_id != self._description.id or self._description.dp_rank:
                raise InvalidRequestError("worker_id", "is not that of the worker at this address")
            await self._lifecycle.control(request)
        return ControlResponse()

    async def Profile(self, request: ProfileRequest, context: Context) -> ProfileResponse:
        async with errors_as_status(context):
            if request.worker_id != self._description.id:
                raise InvalidRequestError("worker_id", "is not that of the worker at this address")
            if request.steps > MAX_PROFILE_STEPS:
                raise InvalidRequestError("steps", f"must be at most {MAX_PROFILE_STEPS}")
            try:
                folder = self._profiler.start(request.steps, request.number)
            except OSError as error:
                raise UnavailableError(f"it cannot write a profile: {error}") from None
        return ProfileResponse(folder=str(folder), number=self._profiler.number)

    async def MergeCatalog(
        self, request: MergeCatalogRequest, context: Context
    ) -> MergeCatalogResponse:
        self._orders.merge(request.entries)
        return MergeCatalogResponse(entries=self._orders.catalog.entries)

    async def StageWeights(self, request: StageWeightsRequest, context: Context) -> None:  # type: ignore[override]
        async with errors_as_status(context), self._orders.staging(request.source) as weights:
            await context.write(
                StageWeightsResponse(fingerprint=weights.fingerprint, original=weights.original)
            )
            await asyncio.Event().wait()  # until the router ends the call, or its deadline does

    async def Describe(self, request: DescribeRequest, context: Context) -> DescribeResponse:
        return self.report()

    def report(self) -> DescribeResponse:
        stats = self._loop.stats()
        is_first = self._description.dp_rank == 0
        report = DescribeResponse(
            role=role_to_proto(self._lifecycle.role),
            phase=self._lifecycle.phase,
            running=stats.running,
            waiting=stats.waiting + self._residency.waiting,
            disk=self._disk.report() if self._disk else None,
            generating=stats.generating,
            adapters=self._residency.digests,
            model=model_to_proto(self._loop.info.limits, self._loop.info.identity),
            catalog_digest=self._orders.catalog.digest,
            obeyed=self._orders.obeyed,
            disobeyed=self._orders.problems,
            queued_tokens=stats.queued_tokens,
            drafted_tokens=stats.drafts.drafted,
            accepted_tokens=stats.drafts.accepted,
            steps=stats.steps,
            prefill_tokens_per_second=stats.prefill_tokens_per_second,
            leases=len(self._replica.leases),
            replica_addresses=self._replica.leader_addresses[1:] if is_first else [],
            next_event=self._events.next_number,
            checksum_mismatches=self._puller.checksum_mismatches,
            read_bytes_per_second=self._puller.rate.per_second,
            totals=Totals(
                step_seconds=stats.step_seconds,
                prompt_seconds=stats.prompt_seconds,
                step_tokens=stats.step_tokens,
                looked_up=stats.tokens_looked_up,
                found=stats.tokens_found,
                preemptions=stats.preemptions,
                rejections=stats.rejections,
                encoded_images=self._loop.images.encoded,
            ),
        )
        report.totals.MergeFrom(self._puller.totals)
        report.MergeFrom(_describe_cache(self._loop.info.layouts, stats.pools))
        report.MergeFrom(self._description)
        return report
