"""Serves a worker over gRPC."""

import logging
from collections.abc import Callable
from functools import partial

import grpc

from splitserve.common.rpc.addresses import Endpoints, join_address, reachable_host
from splitserve.common.rpc.channels import grpc_server
from splitserve.common.transfer.grpc_transport import TransferService
from splitserve.common.worker.worker import Worker, WorkerService
from splitserve.protos.v1.transfer_pb2_grpc import add_TransferServicer_to_server
from splitserve.protos.v1.worker_pb2_grpc import add_WorkerServicer_to_server

logger = logging.getLogger(__name__)


async def serve_worker(
    worker: Worker,
    own_services: dict[str, Callable[[grpc.aio.Server], None]],
    on_ready: Callable[[Endpoints], None],
) -> None:
    """Until it is cancelled or the engine fails, so health never outlives the engine loop."""
    transfers = TransferService(worker.loop.engine.storage, worker.leases)
    services = own_services | {
        "splitserve.v1.Worker": partial(add_WorkerServicer_to_server, WorkerService(worker)),
        "splitserve.v1.Transfer": partial(add_TransferServicer_to_server, transfers),
    }
    settings = worker.settings
    async with grpc_server(settings.host, settings.grpc_port, services) as server:
        await server.set_serving(True)
        address = join_address(reachable_host(settings.host), server.port)
        logger.info("%s is serving on %s", worker.id, address)
        on_ready(Endpoints(address))
        await worker.loop.run()
