"""The Python clients, and the options and results that the offline engine shares with them."""

from splitserve.client.errors import AuthenticationError
from splitserve.client.options import ChatOptions, Options
from splitserve.client.remote import AsyncClient, Client
from splitserve.client.results import Choice, Delta, Event, Logprob, Result, Route, ToolCall, Usage
from splitserve.client.streams import AsyncStream, Stream
from splitserve.common.base.errors import (
    ContextLengthError,
    InvalidRequestError,
    OverloadedError,
    RequestError,
    StartupError,
    UnavailableError,
    UnknownModelError,
)
from splitserve.router.core.errors import DeadlineError

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "AuthenticationError",
    "ChatOptions",
    "Choice",
    "Client",
    "ContextLengthError",
    "DeadlineError",
    "Delta",
    "Event",
    "InvalidRequestError",
    "Logprob",
    "Options",
    "OverloadedError",
    "RequestError",
    "Result",
    "Route",
    "StartupError",
    "Stream",
    "ToolCall",
    "UnavailableError",
    "UnknownModelError",
    "Usage",
]
