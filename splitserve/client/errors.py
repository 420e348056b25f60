"""A failed call as the exception that the router raised."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from splitserve.common.base.errors import (
    InvalidRequestError,
    OverloadedError,
    RequestError,
    UnavailableError,
    UnknownModelError,
    invalid_request_from,
)
from splitserve.router.core.errors import DeadlineError


class AuthenticationError(RequestError):
    """The API key is missing or wrong."""


@contextmanager
def statuses_as_errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as status:
        raise _error(status.code(), status.details() or status.code().name, address) from None


def _error(code: grpc.StatusCode, details: str, address: str) -> RequestError:
    match code:
        case grpc.StatusCode.INVALID_ARGUMENT:
            return invalid_request_from(details)
        case grpc.StatusCode.NOT_FOUND:
            return UnknownModelError(details)
        case grpc.StatusCode.UNAUTHENTICATED:
            return AuthenticationError(f"{address} needs its API key. Give it as api_key.")
        case grpc.StatusCode.RESOURCE_EXHAUSTED if "larger than max" in details:
            return InvalidRequestError(None, f"the request is too large: {details}")
        case grpc.StatusCode.RESOURCE_EXHAUSTED:
            return OverloadedError(details)
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return DeadlineError()
        case grpc.StatusCode.UNAVAILABLE if "failed to connect" in details:
            return UnavailableError(
                f"cannot reach {address}. Check that it is a router's gRPC port, and that `tls` "
                f"suits it ({details})"
            )
        case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.CANCELLED:
            return UnavailableError(details)
        case grpc.StatusCode.UNIMPLEMENTED:
            return RequestError(f"{address} does not serve this call. Is it a router? ({details})")
        case _:
            return RequestError(details)
