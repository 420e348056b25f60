"""Request errors as gRPC statuses, and back."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from splitserve.common.base.errors import (
    AbortedError,
    HandoffError,
    InvalidRequestError,
    OverloadedError,
    RecalledError,
    RequestError,
    UnavailableError,
    UnknownModelError,
    invalid_request_from,
)

Context = grpc.aio.ServicerContext[Any, Any]

_CODES: dict[type, grpc.StatusCode] = {
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    UnknownModelError: grpc.StatusCode.NOT_FOUND,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    RecalledError: grpc.StatusCode.FAILED_PRECONDITION,
    AbortedError: grpc.StatusCode.ABORTED,
    HandoffError: grpc.StatusCode.ABORTED,
    RequestError: grpc.StatusCode.INTERNAL,
}
# In the initial metadata of Generate and Decode, which tells a caller whom it may have killed.
ACCEPTED = "splitserve-accepted", "true"
# In the trailers of a router's own error, which tells a client that the router has not been lost.
REFUSED = "splitserve-refused", "true"
_MAX_DETAILS = 600  # details travel in a header, and a client drops one that is too large


@asynccontextmanager
async def errors_as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        code = next(_CODES[kind] for kind in type(error).__mro__ if kind in _CODES)
        await context.abort(code, str(error)[:_MAX_DETAILS])


def error_from_status(status: grpc.aio.AioRpcError, peer: str) -> RequestError:
    details = status.details() or status.code().name
    match status.code():
        case grpc.StatusCode.INVALID_ARGUMENT:
            return invalid_request_from(details)
        case grpc.StatusCode.RESOURCE_EXHAUSTED:
            return OverloadedError(details)
        case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.CANCELLED:
            return UnavailableError(f"lost {peer}: {details}")
        case grpc.StatusCode.FAILED_PRECONDITION:
            return RecalledError()
        case grpc.StatusCode.ABORTED:
            return AbortedError()
        case _:
            return RequestError(f"{peer} failed: {details}")
