"""The router process: the APIs and the polling of workers, on one event loop."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable

from splitserve.common.base.addresses import Endpoints, join_address, listen, reachable_host
from splitserve.common.base.resources import return_large_blocks_when_freed
from splitserve.common.base.signals import draining_on_sigterm
from splitserve.common.base.tasks import alongside, together
from splitserve.common.rpc.channels import (
    RunningServer,
    grpc_server,
)
from splitserve.common.rpc.http_server import HttpServer, http_server
from splitserve.common.telemetry.tracing import exporting_traces
from splitserve.router.api.admin.control import AdminApi
from splitserve.router.api.admin.status import StatusApi
from splitserve.router.api.anthropic.api import AnthropicApi
from splitserve.router.api.grpc import InferenceService
from splitserve.router.api.openai.api import OpenAiApi
from splitserve.router.api.responses.api import ResponsesApi
from splitserve.router.core.callers import Callers
from splitserve.router.core.catalog import read_catalog
from splitserve.router.core.settings import FrontendSettings, RouterSettings
from splitserve.router.fleet.autoscaler import Autoscaler
from splitserve.router.fleet.fleet import Fleet
from splitserve.router.fleet.pacer import Pacer
from splitserve.router.http.access import client_access
from splitserve.router.http.api import HttpApi
from splitserve.router.http.app import HttpApp
from splitserve.router.pipeline.adapter_names import try_fixed_adapters
from splitserve.router.pipeline.router import Router
from splitserve.router.text.served_model import ServedModel

logger = logging.getLogger(__name__)

HTTP_APIS: list[type[HttpApi]] = [OpenAiApi, ResponsesApi, AnthropicApi, StatusApi]
_POLL_SECONDS = 1


async def serve(settings: RouterSettings, on_ready: Callable[[Endpoints], None]) -> None:
    return_large_blocks_when_freed()
    with exporting_traces(settings.otlp_endpoint, "router", f"router-{secrets.token_hex(6)}"):
        await _serve(settings, on_ready)


async def _serve(settings: RouterSettings, on_ready: Callable[[Endpoints], None]) -> None:
    callers = Callers(settings)
    access = client_access(settings, callers)
    listener = listen(settings.host, settings.http_port, "--http-port")
    pacer = Pacer()
    fleets = [
        Fleet(entry, await asyncio.to_thread(ServedModel.load, entry), settings.peer_timeout, pacer)
        for entry in read_catalog(settings)
    ]
    router = Router(
        fleets, settings.max_requests, settings.log_requests, settings.next_turn_prefill
    )
    await together(map(_poll, fleets))
    await together(try_fixed_adapters(fleet) for fleet in fleets if fleet.can_serve)
    services: list[object] = [InferenceService(router, callers)]
    app = http_app(router, settings, callers)
    async with (
        app.running(),
        grpc_server(
            settings.host, settings.grpc_port, services, None, access, router.most_bytes
        ) as server,
        http_server(app, listener, settings.tls_cert, settings.tls_key) as http,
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
                async with alongside(
                    _poll_workers(server, fleets),
                    _follow_tenants(callers),
                    *(fleet.watch_pulses() for fleet in fleets),
                ):
                    on_ready(endpoints)
                    await terminated.wait()
                    await _finish_streams(server, http, settings.drain_timeout)
        finally:
            # Before the servers, so that open requests end with a proper error.
            for fleet in fleets:
                fleet.close()


def http_app(router: Router[Fleet], settings: FrontendSettings, callers: Callers) -> HttpApp:
    others = (api(router, settings, callers) for api in HTTP_APIS)
    return HttpApp(AdminApi(router, settings, callers), *others)


async def _follow_tenants(callers: Callers) -> None:
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        await asyncio.to_thread(callers.reload)


async def _poll_workers(server: RunningServer, fleets: list[Fleet]) -> None:
    autoscalers = [Autoscaler(fleet) for fleet in fleets if fleet.settings.has_goals]
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        await together(map(_poll, fleets))
        await together(autoscaler.update() for autoscaler in autoscalers)
        await _report_health(server, fleets)


async def _finish_streams(server: RunningServer, http: HttpServer, seconds: float) -> None:
    logger.info("Taking no new connections, and finishing the open requests")
    connections = http.server_state.connections
    http.acceptor.close()
    for connection in list(connections):
        connection.shutdown()  # an idle one closes now, and a busy one after its response

    async def http_finished() -> None:
        while connections:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await together([server.finish_calls(2 * seconds), http_finished()])


async def _poll(fleet: Fleet) -> None:
    await fleet.discover()
    await fleet.refresh()


async def _report_health(server: RunningServer, fleets: list[Fleet]) -> None:
    await server.set_serving(any(fleet.can_serve for fleet in fleets))
