"""gRPC channels and servers, with settings that match at both ends."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from splitserve.common.rpc.addresses import join_address, listen

AddService = Callable[[grpc.aio.Server], None]

MAX_MESSAGE_BYTES = 16 << 20
SHUTDOWN_GRACE_SECONDS = 1

_CHANNEL_OPTIONS = {
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    # A worker that restarts is found again within a second.
    "grpc.initial_reconnect_backoff_ms": 200,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.enable_http_proxy": 0,
}
_SERVER_OPTIONS = {
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    # With reuse, a second server on a busy port would start and steal half of its calls.
    "grpc.so_reuseport": 0,
    # Ends the calls of a client that vanished, and lets clients ping as often as they can.
    "grpc.keepalive_time_ms": 30_000,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 1000,
    "grpc.http2.max_pings_without_data": 0,
}


def connect(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, list(_CHANNEL_OPTIONS.items()))


@dataclass(frozen=True, slots=True)
class RunningServer:
    port: int
    services: list[str]
    _health: health.aio.HealthServicer

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", *self.services):
            await self._health.set(service, statuses.SERVING if serving else statuses.NOT_SERVING)


@asynccontextmanager
async def grpc_server(
    host: str,
    port: int,
    services: dict[str, AddService],
    prepare: Callable[[int], Awaitable[object]] | None = None,
) -> AsyncIterator[RunningServer]:
    """Serves the named services, with standard health and reflection. It starts not serving.

    `prepare` is given the port, and no call is answered until it is done.
    """
    server = grpc.aio.server(options=list(_SERVER_OPTIONS.items()))
    for add in services.values():
        add(server)
    health_service = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    reflection.enable_server_reflection(
        [*services, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    listen(host, port, "--grpc-port").close()  # gRPC's own error does not name the cause
    port = server.add_insecure_port(join_address(host, port))
    running = RunningServer(port, list(services), health_service)
    await running.set_serving(False)
    if prepare is not None:
        await prepare(port)
    await server.start()
    try:
        yield running
    finally:
        await health_service.enter_graceful_shutdown()
        await server.stop(SHUTDOWN_GRACE_SECONDS)
