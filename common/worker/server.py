"""Serves a worker over gRPC."""

import contextlib
import logging
import socket
from collections.abc import Callable
from functools import partial

from splitserve.common.parallel.channel import Dismissed
from splitserve.common.rpc.addresses import Endpoints, join_address, reachable_host
from splitserve.common.rpc.channels import AddService, grpc_server
from splitserve.common.rpc.messages import model_to_proto, role_to_proto, versions_to_proto
from splitserve.common.rpc.status import Context
from splitserve.common.settings import Role, WorkerSettings
from splitserve.common.worker.follower import follow
from splitserve.common.worker.rank import running_rank
from splitserve.common.worker.worker import Worker
from splitserve.protos.v1.worker_pb2 import DescribeRequest, DescribeResponse, WorkerLayout
from splitserve.protos.v1.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server

logger = logging.getLogger(__name__)


async def run_rank(
    role: Role,
    settings: WorkerSettings,
    number: int,
    listener: socket.socket | None,
    services: Callable[[Worker], dict[str, AddService]],
    on_ready: Callable[[Endpoints], None],
) -> None:
    """Leads a replica or follows its leader, until rank 0 stops."""
    with contextlib.suppress(Dismissed):
        async with running_rank(role, settings, number, listener) as rank:
            if rank.mesh.partition.rank_in_replica:
                await follow(rank)
            else:
                worker = Worker(rank)
                await serve_worker(worker, services(worker), on_ready)


async def serve_worker(
    worker: Worker, own_services: dict[str, AddService], on_ready: Callable[[Endpoints], None]
) -> None:
    """Until it is cancelled or the engine fails, so health never outlives the engine loop."""
    describe = partial(add_WorkerServicer_to_server, WorkerService(worker))
    services = own_services | worker.rank.services | {"splitserve.v1.Worker": describe}
    host, port = worker.rank.host, 0 if worker.dp_rank else worker.settings.grpc_port
    async with grpc_server(host, port, services, worker.meet) as server:
        await server.set_serving(True)
        if worker.dp_rank == 0:
            address = join_address(reachable_host(host), server.port)
            logger.info("%s is serving on %s", worker.id, address)
            on_ready(Endpoints(address))
        await worker.loop.run()


class WorkerService(WorkerServicer):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def Describe(self, request: DescribeRequest, context: Context) -> DescribeResponse:
        worker, engine, settings = self._worker, self._worker.engine, self._worker.settings
        states = engine.scheduler.states
        return DescribeResponse(
            id=worker.id,
            role=role_to_proto(worker.rank.role),
            pids=worker.rank.pids,
            model=model_to_proto(engine.limits, engine.identity),
            running=len(engine.scheduler.running),
            waiting=len(engine.scheduler.waiting),
            blocks_total=engine.scheduler.pool.total,
            blocks_held=engine.scheduler.pool.held,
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
            dp_rank=worker.dp_rank,
            replica_addresses=worker.replica_addresses * (worker.dp_rank == 0),
        )
