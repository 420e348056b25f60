"""A secret in the `authorization` header: sending it on a gRPC channel, and checking it."""

import hashlib
import hmac
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Self

import grpc

logger = logging.getLogger(__name__)

_OPEN_METHODS = "/grpc.health.v1.Health/"
_CALL_KINDS = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")
_QUIET_SECONDS = 60


def bearer_metadata(secret: str) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {secret}"),)


def bearer_of(header: str | bytes) -> str:
    """Empty if the header has another scheme."""
    raw = header.encode(errors="replace") if isinstance(header, str) else header
    scheme, _, given = raw.strip().partition(b" ")
    return given.strip().decode("latin-1") if scheme.lower() == b"bearer" else ""


def is_secret(secret: str, given: str) -> bool:
    """Digests are compared, so the time taken tells nothing of the secret, not even its length."""
    return hmac.compare_digest(*(hashlib.sha256(one.encode()).digest() for one in (given, secret)))


class BearerCheck(grpc.aio.ServerInterceptor):
    """Refuses every call without a secret that it accepts, but for standard health checks."""

    def __init__(self, accepts: Callable[[str], object], refusal: str) -> None:
        self._accepts = accepts
        self._refusal = refusal
        self._quiet_until = 0.0

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        call = handler_call_details
        header = dict(call.invocation_metadata or ()).get("authorization", "")
        if call.method.startswith(_OPEN_METHODS) or self._accepts(bearer_of(header)):
            return await continuation(call)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _refuse(self, requests: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        if time.monotonic() >= self._quiet_until:  # or a caller that retries would fill the log
            self._quiet_until = time.monotonic() + _QUIET_SECONDS
            logger.warning("Refused a call from %s: %s", context.peer(), self._refusal)
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, self._refusal)


class BearerChannel:
    """Not an interceptor, which would wrap each call in a task and change how it is cancelled."""

    def __init__(self, channel: grpc.aio.Channel, secret: str) -> None:
        self._channel = channel
        self._metadata = bearer_metadata(secret)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._channel, name)
        if name not in _CALL_KINDS:
            return member
        return lambda *args, **options: partial(self._call, member(*args, **options))

    def _call(self, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        metadata = (*(options.pop("metadata", None) or ()), *self._metadata)
        return method(*args, metadata=metadata, **options)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._channel.close(None)
