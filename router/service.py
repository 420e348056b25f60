"""The router process: both client APIs and the watch on the workers, on one event loop."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import uvicorn
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from splitserve.common.rpc.addresses import Endpoints, join_address, listen, reachable_host
from splitserve.common.rpc.channels import (
    SHUTDOWN_GRACE_SECONDS,
    AddService,
    RunningServer,
    grpc_server,
)
from splitserve.common.signals import draining_on_sigterm
from splitserve.common.tasks import alongside, together
from splitserve.protos.v1.inference_pb2_grpc import add_InferenceServicer_to_server
from splitserve.router.access import KeyCheck, client_access
from splitserve.router.admin import AdminApi
from splitserve.router.catalog import read_catalog
from splitserve.router.fleet import Fleet
from splitserve.router.grpc_api import InferenceService
from splitserve.router.http_api import HttpApi
from splitserve.router.router import Router
from splitserve.router.served_model import ServedModel
from splitserve.router.settings import RouterSettings

logger = logging.getLogger(__name__)

# Longer than clients keep an idle connection, so they never reuse one that is being closed.
_KEEP_ALIVE_SECONDS = 120
_POLL_SECONDS = 1


async def serve(settings: RouterSettings, on_ready: Callable[[Endpoints], None]) -> None:
    access = client_access(settings)
    listener = listen(settings.host, settings.http_port, "--http-port")
    fleets = [
        Fleet(entry, await asyncio.to_thread(ServedModel.load, entry), settings.peer_timeout)
        for entry in read_catalog(settings)
    ]
    router = Router(fleets, settings.max_requests)
    await together(map(_survey, fleets))
    add = partial(add_InferenceServicer_to_server, InferenceService(router))
    services: dict[str, AddService] = {"splitserve.v1.Inference": add}
    app = HttpApi(router).app()
    app.router.routes += [Route("/livez", _alive), *AdminApi(fleets).routes()]
    async with (
        grpc_server(settings.host, settings.grpc_port, services, access=access) as server,
        _http_server(app, listener, settings) as http,
    ):
        await _report_health(server, fleets)
        host, scheme = reachable_host(settings.host), "https" if access.tls else "http"
        endpoints = Endpoints(
            grpc=join_address(host, server.port),
            http=f"{scheme}://{join_address(host, listener.getsockname()[1])}",
        )
        logger.info("Serving HTTP on %s and gRPC on %s", endpoints.http, endpoints.grpc)
        terminated = asyncio.Event()
        try:
            with draining_on_sigterm(terminated.set):
                async with alongside(_watch(server, fleets)):
                    on_ready(endpoints)
                    await terminated.wait()
                    await _finish_streams(server, http, settings.drain_timeout)
        finally:
            # Before the servers, so that open requests end with a proper error.
            for fleet in fleets:
                fleet.close()


async def _alive(request: Request) -> Response:
    return JSONResponse({"status": "ok"})


async def _watch(server: RunningServer, fleets: list[Fleet]) -> None:
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        await together(map(_survey, fleets))
        await _report_health(server, fleets)


async def _finish_streams(server: RunningServer, http: uvicorn.Server, seconds: float) -> None:
    logger.info("Taking no new connections, and finishing the open requests")
    connections = http.server_state.connections
    for listener in http.servers:
        listener.close()
    for connection in list(connections):
        connection.shutdown()  # an idle one closes now, and a busy one after its response

    async def http_finished() -> None:
        while connections:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await together([server.finish_calls(2 * seconds), http_finished()])


async def _survey(fleet: Fleet) -> None:
    await fleet.discover()
    await fleet.refresh()


async def _report_health(server: RunningServer, fleets: list[Fleet]) -> None:
    await server.set_serving(any(fleet.can_serve for fleet in fleets))


@asynccontextmanager
async def _http_server(
    app: ASGIApp, listener: socket.socket, settings: RouterSettings
) -> AsyncIterator[uvicorn.Server]:
    config = uvicorn.Config(
        KeyCheck(app, settings),
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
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
        while not (server.started or serving.done()):  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        yield server
    finally:
        server.should_exit = True
        await serving


class _SignalFreeServer(uvicorn.Server):
    """Signals are the process's business: it stops gRPC and HTTP together."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield
