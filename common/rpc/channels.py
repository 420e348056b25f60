"""gRPC channels and servers, with settings that match at both ends."""

import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import cast

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from splitserve.common.base.addresses import join_address, listen
from splitserve.common.base.errors import StartupError
from splitserve.common.config.settings import ServiceCredentials
from splitserve.common.rpc.bearer import BearerChannel, BearerCheck, is_secret
from splitserve.common.rpc.tls import SERVICE_NAME, Tls

MAX_MESSAGE_BYTES = 16 << 20
MAX_MESSAGE_BYTES_WITH_IMAGES = 64 << 20  # from a client, if the router has a model that takes any
SHUTDOWN_GRACE_SECONDS = 1
_READY = "ready"  # a service name for health checks

_CHANNEL_OPTIONS = {
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    # A worker that restarts is found again within a second.
    "grpc.initial_reconnect_backoff_ms": 200,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.enable_http_proxy": 0,
}
_SERVER_OPTIONS = {
    # With reuse, a second server on a busy port would start and steal half of its calls.
    "grpc.so_reuseport": 0,
    # Ends the calls of a client that vanished, and lets clients ping as often as they can.
    "grpc.keepalive_time_ms": 30_000,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 1000,
    "grpc.http2.max_pings_without_data": 0,
}


@dataclass(frozen=True, slots=True)
class Access:
    """What a server asks of its callers, and what it tells those who lack the secret."""

    secret: str | None = field(default=None, repr=False)
    refusal: str = ""
    tls: Tls | None = None
    accepts: Callable[[str], object] | None = None  # for a server that knows several secrets


_service_access = Access()


def secure_services(settings: ServiceCredentials) -> None:
    """Sets the credentials of the channels and servers that this process opens from now on."""
    global _service_access
    cert, key, ca = settings.service_tls_cert, settings.service_tls_key, settings.service_tls_ca
    _service_access = Access(
        settings.service_token,
        "the service token is missing or wrong. Give every service the same --service-token",
        Tls.between_services(cert, key, ca) if cert and key and ca else None,
    )


def connect(address: str, access: Access | None = None) -> grpc.aio.Channel:
    """To another service. Without `access`, with this process's credentials."""
    return cast(grpc.aio.Channel, _connect(grpc.aio, address, access or _service_access))


def connect_blocking(address: str, access: Access | None = None) -> grpc.Channel:
    """The same, for a thread."""
    return cast(grpc.Channel, _connect(grpc, address, access or _service_access))


def _connect(flavour: ModuleType, address: str, access: Access) -> object:
    options = list(_CHANNEL_OPTIONS.items())
    if tls := access.tls:
        credentials = grpc.ssl_channel_credentials(tls.authority, tls.key, tls.chain)
        named = [*options, ("grpc.ssl_target_name_override", SERVICE_NAME)]
        channel = flavour.secure_channel(address, credentials, named)
    else:
        channel = flavour.insecure_channel(address, options)
    return BearerChannel(channel, access.secret) if access.secret else channel


def describe_failure(error: grpc.RpcError) -> str:
    """Completes "The worker ..." for a call that should have been answered."""
    if error.code() == grpc.StatusCode.UNAUTHENTICATED:
        return f"refuses calls: {error.details()}"
    if any(word in (error.details() or "").lower() for word in ("ssl", "tls")):
        return "fails the TLS handshake. Give every service --service-tls-* from one authority"
    return f"does not answer ({error.code().name})"


@dataclass(frozen=True, slots=True)
class RunningServer:
    port: int
    services: list[str]
    _health: health.aio.HealthServicer
    _server: grpc.aio.Server

    async def set_serving(self, serving: bool) -> None:
        await self._set(["", _READY, *self.services], serving)

    async def set_ready(self, ready: bool) -> None:
        """A service that drains is alive, and wants no new work."""
        await self._set([_READY], ready)

    async def finish_calls(self, seconds: float) -> None:
        """Takes no new ones."""
        await self._health.enter_graceful_shutdown()
        await self._server.stop(seconds)

    async def _set(self, services: list[str], serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in services:
            await self._health.set(service, statuses.SERVING if serving else statuses.NOT_SERVING)


@asynccontextmanager
async def grpc_server(
    host: str,
    port: int,
    servicers: list[object],
    prepare: Callable[[int], Awaitable[object]] | None = None,
    access: Access | None = None,
    most_bytes: int = MAX_MESSAGE_BYTES + MAX_MESSAGE_BYTES_WITH_IMAGES,
) -> AsyncIterator[RunningServer]:
    """Serves our servicers, with standard health and reflection. It starts not serving.

    `prepare` is given the port, and no call is answered until it is done. Without `access`, the
    callers are other services.
    """
    access = access or _service_access
    accepts = partial(is_secret, access.secret) if access.secret else access.accepts
    checks = [BearerCheck(accepts, access.refusal)] if accepts else []
    options = [*_SERVER_OPTIONS.items(), ("grpc.max_receive_message_length", most_bytes)]
    server = grpc.aio.server(interceptors=checks, options=options)
    services = [name for servicer in servicers for name in _add(servicer, server)]
    health_service = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    reflection.enable_server_reflection(
        [*services, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    listen(host, port, "--grpc-port").close()  # gRPC's own error does not name the cause
    port = _bind(server, join_address(host, port), access.tls)
    running = RunningServer(port, services, health_service, server)
    await running.set_serving(False)
    if prepare is not None:
        await prepare(port)
    await server.start()
    try:
        yield running
    finally:
        await running.finish_calls(SHUTDOWN_GRACE_SECONDS)


def _add(servicer: object, server: grpc.aio.Server) -> Iterator[str]:
    """As each generated class that it derives from. Yields the names of those services."""
    for base in type(servicer).__mro__:
        if add := getattr(sys.modules[base.__module__], f"add_{base.__name__}_to_server", None):
            add(servicer, server)
            yield f"splitserve.v1.{base.__name__.removesuffix('Servicer')}"


def _bind(server: grpc.aio.Server, address: str, tls: Tls | None) -> int:
    if tls is None:
        return server.add_insecure_port(address)
    mutual = tls.authority is not None
    credentials = grpc.ssl_server_credentials([(tls.key, tls.chain)], tls.authority, mutual)
    try:
        return server.add_secure_port(address, credentials)
    except RuntimeError:
        raise StartupError(
            "gRPC cannot serve with this TLS certificate. Use one with an RSA or ECDSA key."
        ) from None
