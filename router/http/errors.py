"""The status of each error, and the shape that it has unless an API has its own: OpenAI's."""

import re
from collections.abc import Mapping
from http import HTTPStatus

from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.responses import Response

from splitserve.common.base.errors import (
    AbortedError,
    ContextLengthError,
    InvalidRequestError,
    OverloadedError,
    RequestError,
    UnavailableError,
    UnknownModelError,
)
from splitserve.router.core.errors import (
    DeadlineError,
    RateLimitError,
    TooLargeError,
    UnsupportedFieldError,
)
from splitserve.router.http.bodies import json_response

# The status and the code. Codes are OpenAI's, where it has one for the cause.
_KINDS: dict[type, tuple[int, str]] = {
    InvalidRequestError: (400, "invalid_value"),
    UnsupportedFieldError: (400, "unsupported_parameter"),
    ContextLengthError: (400, "context_length_exceeded"),
    UnknownModelError: (404, "model_not_found"),
    DeadlineError: (408, "request_timeout"),  # the client chose it, so it is no fault of the server
    TooLargeError: (413, "request_too_large"),
    OverloadedError: (429, "rate_limit_exceeded"),
    UnavailableError: (503, "service_unavailable"),
    AbortedError: (503, "request_aborted"),
    Exception: (500, "server_error"),
}
_TYPES = {
    408: "timeout_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
# langchain takes any 404 from these to say that the model is missing, so they get 405.
_CALL_OF_A_MODEL = re.compile(
    r"/(completions|responses|embeddings|moderations|messages|rerank|(audio|images)/\w+)/?$"
)


class ErrorDetails(Struct):
    message: str
    type: str
    param: str | None
    code: str


class Error(Struct):
    error: ErrorDetails


class UnknownRouteError(HTTPException):
    def __init__(self, method: str, path: str) -> None:
        message = f"this server has no route {method} {path:.200}. /docs lists those that it has"
        if method == "POST" and _CALL_OF_A_MODEL.search(path):
            super().__init__(405, message, {"Allow": ""})
        else:
            super().__init__(404, message)


def error_body(error: Exception, field_names: Mapping[str, str] = {}) -> Error:
    """`field_names` has the API's own names for fields that the pipeline calls otherwise."""
    status, code = status_and_code(error)
    field = error.field if isinstance(error, InvalidRequestError) else None
    kind, message = _TYPES.get(status, "invalid_request_error"), error_message(error)
    if field is not None and field in field_names:
        field, message = field_names[field], field_names[field] + message.removeprefix(field)
    return Error(ErrorDetails(message, kind, field, code))


def error_response(error: Exception, body: Struct) -> Response:
    status, _ = status_and_code(error)
    headers = {"Retry-After": "1"} if status in (429, 503) else None
    if isinstance(error, HTTPException | RateLimitError) and error.headers:
        headers = dict(error.headers)
    return json_response(body, status, headers)


def status_and_code(error: Exception) -> tuple[int, str]:
    if not isinstance(error, HTTPException):
        return next(_KINDS[kind] for kind in type(error).__mro__ if kind in _KINDS)
    status = HTTPStatus(error.status_code)
    if isinstance(error, UnknownRouteError):
        return status, "unknown_url"
    return status, "invalid_api_key" if status == HTTPStatus.UNAUTHORIZED else status.name.lower()


def error_message(error: Exception) -> str:
    if isinstance(error, HTTPException):
        return error.detail
    return str(error) if isinstance(error, RequestError) else "internal error: see the router's log"
