"""Tells routers what a replica serves and how busy it is, and takes their orders."""

from dataclasses import dataclass

from splitserve.common.base.errors import InvalidRequestError, UnavailableError
from splitserve.common.config.settings import MAX_PROFILE_STEPS
from splitserve.common.engine.loop import EngineLoop
from splitserve.common.rpc.status import Context, errors_as_status
from splitserve.common.transfer.pull import PullStats
from splitserve.common.wire.handshake import VERSIONS
from splitserve.common.wire.messages import model_to_proto, role_to_proto, versions_to_proto
from splitserve.common.worker.event_log import EventLog
from splitserve.common.worker.lifecycle import Lifecycle
from splitserve.common.worker.profiler import Profiler
from splitserve.common.worker.rank import Rank
from splitserve.common.worker.replica import Replica
from splitserve.protos.v1.worker_pb2 import (
    ControlRequest,
    ControlResponse,
    DescribeRequest,
    DescribeResponse,
    ProfileRequest,
    ProfileResponse,
    Totals,
    WorkerLayout,
)
from splitserve.protos.v1.worker_pb2_grpc import WorkerServicer


def describe(leader: Rank, events_address: str) -> DescribeResponse:
    """What stays the same for as long as the replica runs."""
    engine, settings = leader.engine, leader.settings
    config = engine.scheduler.config
    return DescribeResponse(
        id=leader.worker_id,
        dp_rank=leader.mesh.partition.replica,
        first_role=role_to_proto(leader.role),
        pids=leader.pids,
        model=model_to_proto(engine.limits, engine.identity),
        numerics=engine.numerics,
        versions=versions_to_proto(VERSIONS),
        layout=WorkerLayout(
            tp=settings.tp,
            pp=settings.pp,
            dp=settings.dp,
            ep=settings.ep,
            block_size=settings.block_size,
            kv_dtype=engine.storage.kv.layout.dtype,
        ),
        events_address=events_address,
        max_requests=config.max_running + config.max_queue,
        max_batch_tokens=config.max_batch_tokens,
        max_running=config.max_running,
        token_bytes=engine.block_bytes // settings.block_size,
        state_bytes=engine.slot_bytes,
        has_feed=True,
    )


@dataclass(frozen=True)
class WorkerService(WorkerServicer):
    _description: DescribeResponse
    _loop: EngineLoop
    _replica: Replica
    _lifecycle: Lifecycle
    _profiler: Profiler
    _pulls: PullStats
    _events: EventLog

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

    async def Describe(self, request: DescribeRequest, context: Context) -> DescribeResponse:
        return self.report()

    def report(self) -> DescribeResponse:
        loop, scheduler = self._loop, self._loop.engine.scheduler
        states, host = scheduler.states, scheduler.pool.host
        is_first = self._description.dp_rank == 0
        report = DescribeResponse(
            role=role_to_proto(self._lifecycle.role),
            phase=self._lifecycle.phase,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            queued_tokens=scheduler.queued_tokens,
            blocks_total=scheduler.pool.total,
            blocks_held=scheduler.pool.held,
            blocks_cached=scheduler.pool.cached,
            host_blocks_total=host.total if host else 0,
            host_blocks_used=host.cached if host else 0,
            state_slots_total=states.pool.total if states else 0,
            state_slots_held=states.pool.held if states else 0,
            drafted_tokens=scheduler.draft_counts.drafted,
            accepted_tokens=scheduler.draft_counts.accepted,
            steps=loop.steps,
            prefill_tokens_per_second=loop.prefill_rate.per_second,
            leases=len(self._replica.leases),
            replica_addresses=self._replica.leader_addresses[1:] if is_first else [],
            next_event=self._events.next_number,
            checksum_mismatches=self._pulls.checksum_mismatches,
            read_bytes_per_second=self._pulls.rate.per_second,
            totals=Totals(
                step_seconds=loop.step_seconds,
                step_tokens=loop.step_tokens,
                looked_up=scheduler.tokens_looked_up,
                found=scheduler.tokens_found,
                preemptions=scheduler.preemptions,
                rejections=scheduler.rejections,
            ),
        )
        report.totals.MergeFrom(self._pulls.totals)
        report.MergeFrom(self._description)
        return report
