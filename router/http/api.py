"""An HTTP API: its routes, how its clients present a key, and the shape of its errors."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, TypeVar

from msgspec import Struct
from pydantic import BaseModel
from starlette.requests import Request
from starlette.types import ASGIApp

from splitserve.common.base.errors import InvalidRequestError
from splitserve.router.core import request as core
from splitserve.router.core.callers import Callers
from splitserve.router.core.json_input import Json
from splitserve.router.core.settings import FrontendSettings
from splitserve.router.core.tenants import Tenant
from splitserve.router.fleet.fleet import Fleet
from splitserve.router.http.access import (
    NEEDS_API_KEY,
    key_of,
    tenant_of,
    unauthorized,
)
from splitserve.router.http.bodies import Body, StreamableBody, receive_body
from splitserve.router.http.errors import Error, error_body
from splitserve.router.http.generation import GenerationResponse, ReplyRenderer
from splitserve.router.pipeline.parse_queues import parsed
from splitserve.router.pipeline.resume import StreamCursor
from splitserve.router.pipeline.router import Router
from splitserve.router.telemetry.timeline import Timeline
from splitserve.router.text.served_model import ServedModel

B = TypeVar("B", bound=Body)
S = TypeVar("S", bound=StreamableBody)
T = TypeVar("T")

_RESUME_HEADER = "Last-Event-ID"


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

    def __init__(self, router: Router[Fleet], settings: FrontendSettings, callers: Callers) -> None:
        self.router = router
        self.settings = settings
        self.callers = callers

    @abstractmethod
    def operations(self) -> list[Operation]: ...

    def running(self) -> AbstractAsyncContextManager[None]:
        """Open while the router serves. For connections that the API keeps."""
        return nullcontext()

    def authorize(self, request: Request) -> Tenant:
        """Who is calling, or else `HTTPException`. It runs before any of the body is read."""
        if (tenant := self.callers.with_key(key_of(request))) is None:
            raise unauthorized(NEEDS_API_KEY)
        return tenant

    def error_body(self, error: Exception) -> Struct:
        """An `error_type`."""
        return error_body(error)

    async def read(self, http: Request, schema: type[B], use: Callable[[B], T]) -> tuple[B, T]:
        """The body, and what `use` makes of it. A large one is read off the event loop."""

        def parse() -> tuple[B, T]:
            body = schema.parse(data)
            body = body.for_model(self.router.fleet(body.model, tenant_of(http)).model)
            if isinstance(body, StreamableBody) and body.stream:
                http.scope["body_digest"] = hashlib.sha256(data).digest()
            return body, use(body)

        data = await receive_body(http, self.router.most_bytes)
        with self.router.admitted(tenant_of(http)):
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
        tenant = tenant_of(http)
        with self.router.monitor.reading("http", http.headers, tenant.name) as timeline:
            http.scope["request_id"] = timeline.id
            body, request = await read(http)
            request = replace(request, tenant=tenant)
            streams = isinstance(body, StreamableBody) and bool(body.stream)
            cursor = self._cursor(http, request, timeline, streams)
            http.scope["request_id"] = timeline.id
            renderer = make_renderer(body, request, self.router.fleet(request.model, tenant).model)
        updates = self.router.generate(request, timeline, cursor)
        return GenerationResponse(updates, renderer, self.error_body, streams, cursor)

    def _cursor(
        self, http: Request, request: core.Request, timeline: Timeline, streams: bool
    ) -> StreamCursor | None:
        point = http.headers.get(_RESUME_HEADER, "")
        if streams:
            digest = http.scope["path"].encode() + http.scope["body_digest"]
            given = _RESUME_HEADER, point
            return StreamCursor.open(self.callers.stream_key, request, digest, timeline, *given)
        if point:
            raise InvalidRequestError(_RESUME_HEADER, "only a stream can be resumed")
        return None
