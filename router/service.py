"""The router process: both client APIs and the watch on the workers, on one event loop."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from functools import partial

import uvicorn
from starlette.applications import Starlette

from splitserve.common.rpc.addresses import Endpoints, join_address, listen, reachable_host
from splitserve.common.rpc.channels import SHUTDOWN_GRACE_SECONDS, grpc_server
from splitserve.protos.v1.inference_pb2_grpc import add_InferenceServicer_to_server
from splitserve.router.fleet import Fleet
from splitserve.router.grpc_api import InferenceService
from splitserve.router.http_api import HttpApi
from splitserve.router.router import Router
from splitserve.router.served_model import ServedModel
from splitserve.router.settings import RouterSettings

logger = logging.getLogger(__name__)

# Longer than clients keep an idle connection, so they never reuse one that is being closed.
_KEEP_ALIVE_SECONDS = 120


async def serve(settings: RouterSettings, on_ready: Callable[[Endpoints], None]) -> None:
    listener = listen(settings.host, settings.http_port, "--http-port")
    model = await asyncio.to_thread(ServedModel.load, settings)
    router = Router(model, Fleet(settings, model), settings.disagg)
    add = partial(add_InferenceServicer_to_server, InferenceService(router))
    async with (
        grpc_server(settings.host, settings.grpc_port, {"splitserve.v1.Inference": add}) as server,
        _http_server(HttpApi(router).app(), listener),
    ):
        await router.fleet.refresh()
        await server.set_serving(router.fleet.can_serve)
        host = reachable_host(settings.host)
        endpoints = Endpoints(
            grpc=join_address(host, server.port),
            http=f"http://{join_address(host, listener.getsockname()[1])}",
        )
        logger.info("Serving HTTP on %s and gRPC on %s", endpoints.http, endpoints.grpc)
        on_ready(endpoints)
        # Closed before the servers, so that open requests end with a proper error.
        with closing(router.fleet):
            await router.fleet.watch(server.set_serving)


@asynccontextmanager
async def _http_server(app: Starlette, listener: socket.socket) -> AsyncIterator[None]:
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_GRACE_SECONDS,
    )
    server = _SignalFreeServer(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await serving


class _SignalFreeServer(uvicorn.Server):
    """Signals are the process's business: it stops gRPC and HTTP together."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield
