"""Errors in OpenAI's shape."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from splitserve.common.errors import (
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
    UnknownModelError,
)
from splitserve.router.errors import DeadlineError

_STATUSES: dict[type[Exception], int] = {
    InvalidRequestError: 400,
    UnknownModelError: 404,
    OverloadedError: 429,
    UnavailableError: 503,
    DeadlineError: 504,
}


def error_json(error: Exception) -> dict[str, Any]:
    status = _status(error)
    return {
        "error": {
            "message": error.detail if isinstance(error, HTTPException) else str(error),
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
    return _STATUSES.get(type(error), 500)
