"""Errors in OpenAI's shape."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from splitserve.common.errors import (
    InvalidRequestError,
    OverloadedError,
    RequestError,
    UnavailableError,
    UnknownModelError,
)
from splitserve.router.errors import DeadlineError, TooLargeError

_STATUSES: dict[type, int] = {
    InvalidRequestError: 400,
    UnknownModelError: 404,
    DeadlineError: 408,  # the client chose it, so it is no fault of the server
    TooLargeError: 413,
    OverloadedError: 429,
    UnavailableError: 503,
}


def error_json(error: Exception) -> dict[str, Any]:
    status = _status(error)
    return {
        "error": {
            "message": _message(error),
            "type": "invalid_request_error" if status < 429 else "server_error",
            "param": error.field if isinstance(error, InvalidRequestError) else None,
            "code": status,
        }
    }


def error_response(error: Exception) -> JSONResponse:
    status = _status(error)
    headers = {"Retry-After": "1"} if status in (429, 503) else None
    if isinstance(error, HTTPException) and error.headers:
        headers = dict(error.headers)
    return JSONResponse(error_json(error), status, headers)


def _status(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    return next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), 500)


def _message(error: Exception) -> str:
    if isinstance(error, HTTPException):
        return error.detail
    return str(error) if isinstance(error, RequestError) else "internal error: see the router's log"
