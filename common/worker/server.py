"""Serves a worker over gRPC."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence

from splitserve.common.base.addresses import Endpoints, join_address, reachable_host
from splitserve.common.base.signals import draining_on_sigterm
from splitserve.common.base.tasks import alongside
from splitserve.common.config.settings import Role, WorkerSettings
from splitserve.common.parallel.channel import LeaderStopped
from splitserve.common.rpc.channels import RunningServer, grpc_server
from splitserve.common.telemetry.tracing import exporting_traces
from splitserve.common.worker.cache_service import CacheService, Followed
from splitserve.common.worker.describe import WorkerService, describe
from splitserve.common.worker.doctor_service import DoctorService
from splitserve.common.worker.event_log import EventLog
from splitserve.common.worker.follower import follow
from splitserve.common.worker.publisher import publishing
from splitserve.common.worker.rank import running_rank
from splitserve.common.worker.worker import Worker

logger = logging.getLogger(__name__)

MakeServicer = Callable[[Worker], object]


async def run_rank(
    role: Role,
    settings: WorkerSettings,
    number: int,
    rendezvous_token: str | None,
    services: Sequence[MakeServicer],
    on_ready: Callable[[Endpoints], None],
) -> None:
    """Leads a replica or follows its leader, until rank 0 stops."""
    with contextlib.suppress(LeaderStopped):
        async with running_rank(role, settings, number, rendezvous_token) as rank:
            if rank.mesh.partition.rank_in_replica:
                await follow(rank)
            else:
                with exporting_traces(settings.otlp_endpoint, role, rank.worker_id):
                    await serve_worker(Worker(rank), services, on_ready)


async def serve_worker(
    worker: Worker, own_services: Sequence[MakeServicer], on_ready: Callable[[Endpoints], None]
) -> None:
    """Until it has drained or the engine fails, so health never outlives the engine loop."""
    rank, loop, replica, dp_rank = worker.rank, worker.loop, worker.replica, worker.dp_rank
    host, settings = rank.host, rank.settings
    with publishing(settings, host, dp_rank) as (publishers, events_address):
        events = EventLog(loop.journal, dp_rank, publishers)
        memory, disk = Followed(events, loop.cached_keys), None
        if worker.disk:
            listing = worker.disk.listing
            disk = Followed(EventLog(listing.journal, dp_rank, []), listing.cached_keys)
        parts = worker.lifecycle, worker.profiler, worker.puller, events, worker.orders
        describer = WorkerService(
            describe(rank, events_address), loop, replica, worker.residency, *parts, worker.disk
        )
        services = [
            *(make(worker) for make in own_services),
            describer,
            rank.transfer_service(),
            DoctorService(rank, replica),
            CacheService(worker.id, loop, worker.exporter, memory, disk),
        ]
        port = 0 if dp_rank else settings.grpc_port
        async with (
            grpc_server(host, port, services, replica.exchange_shards) as server,
            contextlib.AsyncExitStack() as stack,
        ):
            for cache in filter(None, (memory, disk)):
                stack.callback(cache.events.close)  # first, or the server waits for its streams
            if settings.metrics_port is not None and not dp_rank:
                # Only now, as it brings a whole HTTP stack.
                from splitserve.common.worker.metrics_server import serving_metrics

                await stack.enter_async_context(serving_metrics(describer.report, host, settings))
            await _serve_until_drained(worker, server, on_ready)


async def _serve_until_drained(
    worker: Worker, server: RunningServer, on_ready: Callable[[Endpoints], None]
) -> None:
    await server.set_serving(True)
    lifecycle, dp_rank = worker.lifecycle, worker.dp_rank
    with draining_on_sigterm(lifecycle.ask_to_drain if dp_rank == 0 else worker.rank.ask_to_drain):
        async with alongside(*worker.background_work()):
            if dp_rank:
                await asyncio.Event().wait()  # for rank 0 to dismiss it
            address = join_address(reachable_host(worker.rank.host), server.port)
            logger.info("%s is serving on %s", worker.id, address)
            on_ready(Endpoints(address))
            await lifecycle.drain_requested()
            await server.set_ready(False)
            await lifecycle.drain()
