"""`--metrics-port`: replica 0 serves the metrics of all the worker's replicas."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

import grpc
from prometheus_client import PROCESS_COLLECTOR
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from splitserve.common.base.addresses import as_seen_from, join_address, listen, reachable_host
from splitserve.common.base.tasks import together
from splitserve.common.config.settings import WorkerSettings
from splitserve.common.rpc.channels import connect, describe_failure
from splitserve.common.rpc.http_server import http_server
from splitserve.common.wire.worker_metrics import (
    CONTENT_TYPE,
    exposition,
    picker_metrics,
    replica_metrics,
)
from splitserve.protos.v1.worker_pb2 import DescribeRequest, DescribeResponse
from splitserve.protos.v1.worker_pb2_grpc import WorkerStub

logger = logging.getLogger(__name__)


@asynccontextmanager
async def serving_metrics(
    report: Callable[[], DescribeResponse], host: str, settings: WorkerSettings
) -> AsyncIterator[None]:
    model = settings.served_model_name or settings.model
    listener = listen(host, settings.metrics_port or 0, "--metrics-port")
    own = join_address(reachable_host(host), listener.getsockname()[1])

    async def ask(channel: grpc.aio.Channel) -> DescribeResponse:
        return await WorkerStub(channel).Describe(DescribeRequest(), timeout=settings.peer_timeout)

    async def metrics(request: Request) -> Response:
        try:
            reports = {model: [report(), *await together(map(ask, others))]}
        except grpc.aio.AioRpcError as error:
            return PlainTextResponse(f"A replica {describe_failure(error)}\n", 503)
        every = [*replica_metrics(reports), *picker_metrics(reports), *PROCESS_COLLECTOR.collect()]
        return Response(exposition(every), media_type=CONTENT_TYPE)

    async with AsyncExitStack() as stack:
        others = [
            await stack.enter_async_context(connect(as_seen_from(address, own)))
            for address in report().replica_addresses
        ]
        app = Starlette(routes=[Route("/metrics", metrics)])
        await stack.enter_async_context(http_server(app, listener))
        logger.info("Metrics are at http://%s/metrics", own)
        yield
