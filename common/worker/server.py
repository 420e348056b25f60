"""Serves a worker over gRPC."""

import logging
from collections.abc import Callable
from functools import partial

from splitserve.common.rpc.addresses import Endpoints, join_address, reachable_host
from splitserve.common.rpc.channels import AddService, grpc_server
from splitserve.common.rpc.messages import model_to_proto, role_to_proto, versions_to_proto
from splitserve.common.rpc.status import Context
from splitserve.common.worker.worker import Worker
from splitserve.protos.v1.worker_pb2 import DescribeRequest, DescribeResponse, WorkerLayout
from splitserve.protos.v1.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server

logger = logging.getLogger(__name__)


async def serve_worker(
    worker: Worker, own_services: dict[str, AddService], on_ready: Callable[[Endpoints], None]
) -> None:
    """Until it is cancelled or the engine fails, so health never outlives the engine loop."""
    describe = partial(add_WorkerServicer_to_server, WorkerService(worker))
    services = own_services | worker.rank.services | {"splitserve.v1.Worker": describe}
    settings = worker.settings
    async with grpc_server(settings.host, settings.grpc_port, services) as server:
        await server.set_serving(True)
        address = join_address(reachable_host(settings.host), server.port)
        logger.info("%s is serving on %s", worker.id, address)
        on_ready(Endpoints(address))
        await worker.loop.run()


class WorkerService(WorkerServicer):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def Describe(self, request: DescribeRequest, context: Context) -> DescribeResponse:
        worker, engine, settings = self._worker, self._worker.engine, self._worker.settings
        return DescribeResponse(
            id=worker.id,
            role=role_to_proto(worker.role),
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
                block_size=settings.block_size,
                kv_dtype=engine.storage.kv.layout.dtype,
            ),
            checksum_mismatches=worker.checksum_mismatches,
        )
