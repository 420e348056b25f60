"""An HTTP API: its routes, how its clients present a key, and the shape of its errors."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, TypeVar

from msgspec import Struct
from pydantic import BaseModel
from starlette.requests import Request
from starlette.types import ASGIApp

from splitserve.router.core import request as core
from splitserve.router.core.json_input import Json
from splitserve.router.core.settings import FrontendSettings
from splitserve.router.fleet.fleet import Fleet
from splitserve.router.http.access import NEEDS_API_KEY, require_bearer
from splitserve.router.http.bodies import Body, StreamableBody, receive_body
from splitserve.router.http.errors import Error, error_body
from splitserve.router.http.generation import GenerationResponse, ReplyRenderer
from splitserve.router.pipeline.parse_queues import parsed
from splitserve.router.pipeline.router import Router
from splitserve.router.text.served_model import ServedModel

B = TypeVar("B", bound=Body)
S = TypeVar("S", bound=StreamableBody)
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Operation:
    """A route, with what the OpenAPI document says of it."""

    method: str
    path: str
    handler: Callable[[Request], Awaitable[ASGIApp]]
    summary: str
    answer: type[Struct | BaseModel] | None = None
    body: type[Body] | None = None
    example: Json | None = None
    query: tuple[str, ...] = ()
    media_type: str = "application/json"  # of the answer
    needs_key: bool = True


class HttpApi(ABC):
    error_type: ClassVar[type[Struct]] = Error

    def __init__(self, router: Router[Fleet], settings: FrontendSettings) -> None:
        self.router = router
        self.settings = settings

    @abstractmethod
    def operations(self) -> list[Operation]: ...

    def running(self) -> AbstractAsyncContextManager[None]:
        """Open while the router serves. For connections that the API keeps."""
        return nullcontext()

    def authorize(self, request: Request) -> None:
        """Raises `HTTPException`. It runs before any of the body is read."""
        require_bearer(request, self.settings.api_key, NEEDS_API_KEY)

    def error_body(self, error: Exception) -> Struct:
        """An `error_type`."""
        return error_body(error)

    async def read(self, http: Request, schema: type[B], use: Callable[[B], T]) -> tuple[B, T]:
        """The body, and what `use` makes of it. A large one is read off the event loop."""

        def parse() -> tuple[B, T]:
            body = schema.parse(data)
            body = body.for_model(self.router.fleet(body.model).model)
            return body, use(body)

        data = await receive_body(http, self.router.most_bytes)
        with self.router.admitted():
            return await parsed(len(data), parse)

    async def generate(
        self,
        schema: type[S],
        make_renderer: Callable[[S, core.Request, ServedModel], ReplyRenderer],
        http: Request,
    ) -> GenerationResponse:
        read = partial(self.read, schema=schema, use=schema.request)
        return await self.generate_from(read, make_renderer, http)

    async def generate_from(
        self,
        read: Callable[[Request], Awaitable[tuple[B, core.Request]]],
        make_renderer: Callable[[B, core.Request, ServedModel], ReplyRenderer],
        http: Request,
    ) -> GenerationResponse:
        """For a request that its body does not wholly give."""
        with self.router.monitor.reading("http", http.headers) as timeline:
            http.scope["request_id"] = timeline.id
            body, request = await read(http)
            renderer = make_renderer(body, request, self.router.fleet(request.model).model)
        updates = self.router.generate(request, timeline)
        streams = isinstance(body, StreamableBody) and bool(body.stream)
        return GenerationResponse(updates, renderer, self.error_body, streams)
