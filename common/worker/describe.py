"""Tells routers what a replica serves and how busy it is, and takes their orders."""

from splitserve.common.base.errors import InvalidRequestError, UnavailableError
from splitserve.common.config.settings import MAX_PROFILE_STEPS
from splitserve.common.rpc.status import Context, errors_as_status
from splitserve.common.wire.messages import model_to_proto, role_to_proto, versions_to_proto
from splitserve.common.worker.event_log import EventLog
from splitserve.common.worker.worker import Worker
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


class WorkerService(WorkerServicer):
    def __init__(self, worker: Worker, events: EventLog, events_address: str) -> None:
        self._worker = worker
        self._events = events
        self._events_address = events_address

    async def Control(self, request: ControlRequest, context: Context) -> ControlResponse:
        async with errors_as_status(context):
            if request.worker_id != self._worker.id or self._worker.dp_rank:
                raise InvalidRequestError("worker_id", "is not that of the worker at this address")
            await self._worker.lifecycle.control(request)
        return ControlResponse()

    async def Profile(self, request: ProfileRequest, context: Context) -> ProfileResponse:
        async with errors_as_status(context):
            if request.worker_id != self._worker.id:
                raise InvalidRequestError("worker_id", "is not that of the worker at this address")
            if request.steps > MAX_PROFILE_STEPS:
                raise InvalidRequestError("steps", f"must be at most {MAX_PROFILE_STEPS}")
            try:
                folder = self._worker.profile(request.steps, request.number)
            except OSError as error:
                raise UnavailableError(f"it cannot write a profile: {error}") from None
        return ProfileResponse(folder=str(folder), number=self._worker.captures)

    async def Describe(self, request: DescribeRequest, context: Context) -> DescribeResponse:
        return self.report()

    def report(self) -> DescribeResponse:
        worker, engine, settings = self._worker, self._worker.engine, self._worker.settings
        states, host = engine.scheduler.states, engine.scheduler.pool.host
        config = engine.scheduler.config
        return DescribeResponse(
            id=worker.id,
            role=role_to_proto(worker.lifecycle.role),
            first_role=role_to_proto(worker.rank.role),
            phase=worker.lifecycle.phase,
            pids=worker.rank.pids,
            model=model_to_proto(engine.limits, engine.identity),
            running=len(engine.scheduler.running),
            waiting=len(engine.scheduler.waiting),
            blocks_total=engine.scheduler.pool.total,
            blocks_held=engine.scheduler.pool.held,
            host_blocks_total=host.total if host else 0,
            host_blocks_used=host.cached if host else 0,
            drafted_tokens=engine.scheduler.draft_counts.drafted,
            accepted_tokens=engine.scheduler.draft_counts.accepted,
            leases=len(worker.rank.leases),
            numerics=engine.numerics,
            versions=versions_to_proto(worker.credentials.versions),
            layout=WorkerLayout(
                tp=settings.tp,
                pp=settings.pp,
                dp=settings.dp,
                ep=settings.ep,
                block_size=settings.block_size,
                kv_dtype=engine.storage.kv.layout.dtype,
            ),
            checksum_mismatches=worker.checksum_mismatches,
            state_slots_total=states.pool.total if states else 0,
            state_slots_held=states.pool.held if states else 0,
            steps=worker.loop.steps,
            dp_rank=worker.dp_rank,
            replica_addresses=worker.replica_addresses * (worker.dp_rank == 0),
            events_address=self._events_address,
            next_event=self._events.next_number,
            queued_tokens=engine.scheduler.queued_tokens,
            max_requests=config.max_running + config.max_queue,
            max_batch_tokens=config.max_batch_tokens,
            max_running=config.max_running,
            token_bytes=engine.block_bytes // settings.block_size,
            state_bytes=engine.slot_bytes,
            prefill_tokens_per_second=worker.loop.prefill_rate.per_second,
            read_bytes_per_second=worker.read_rate.per_second,
            blocks_cached=engine.scheduler.pool.cached,
            totals=self._totals(),
            has_feed=True,
        )

    def _totals(self) -> Totals:
        loop, scheduler = self._worker.loop, self._worker.engine.scheduler
        totals = Totals(
            step_seconds=loop.step_seconds,
            step_tokens=loop.step_tokens,
            looked_up=scheduler.tokens_looked_up,
            found=scheduler.tokens_found,
            preemptions=scheduler.preemptions,
            rejections=scheduler.rejections,
        )
        totals.MergeFrom(self._worker.totals)
        return totals
