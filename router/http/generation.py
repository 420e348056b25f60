"""Sends a generation over HTTP, and cancels it if the client leaves."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass

from msgspec import Struct
from msgspec.json import encode
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from splitserve.common.base.errors import RequestError
from splitserve.common.base.tasks import Watchdog, alongside
from splitserve.router.core.events import ReplyUpdate
from splitserve.router.http.bodies import json_response
from splitserve.router.http.errors import error_response
from splitserve.router.pipeline.resume import StreamCursor
from splitserve.router.pipeline.router import UNREAD_SECONDS

_DONE = b"data: [DONE]"
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class ReplyRenderer(ABC):
    """One reply's events in an API's wire format: either streamed, or collected into a whole."""

    @abstractmethod
    def stream(self, update: ReplyUpdate) -> bytes:
        """Server-sent events."""

    def count_from(self, events: int) -> None:  # noqa: B027
        """After a resume: so many have been sent, however few the replay would have made."""

    async def finish(self) -> None:  # noqa: B027
        """What must be done after the last update, and before the client learns of the end."""

    @abstractmethod
    def end_stream(self, error: Struct | None) -> bytes: ...

    @abstractmethod
    def collect(self, update: ReplyUpdate) -> None: ...

    @abstractmethod
    def whole(self, last: ReplyUpdate) -> Struct: ...


@dataclass(frozen=True, slots=True)
class GenerationResponse:
    """Headers wait for the first token, so that an early failure gets its proper status."""

    updates: AsyncGenerator[ReplyUpdate, None]
    renderer: ReplyRenderer
    error_body: Callable[[Exception], Struct]
    stream: bool
    cursor: StreamCursor | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Leaving an unread response unfinished makes the server close the connection.
        with suppress(TimeoutError):
            async with alongside(self._respond(scope, receive, send)):
                # The server also reports a disconnect once the response is complete.
                while (await receive())["type"] != "http.disconnect":
                    pass

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self.updates):
            try:
                first = await anext(self.updates)
                while first.is_replayed:
                    self.renderer.stream(first)
                    first = await anext(self.updates)
                if self.stream:
                    await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
                    await self._send_events(first, scope)
                    return
                response = json_response(await self._collect(first))
            except RequestError as error:
                response = error_response(error, self.error_body(error))
        await response(scope, receive, send)

    async def _collect(self, first: ReplyUpdate) -> Struct:
        self.renderer.collect(last := first)
        async for last in self.updates:
            self.renderer.collect(last)
        await self.renderer.finish()
        return self.renderer.whole(last)

    async def _send_events(self, first: ReplyUpdate, scope: Scope) -> None:
        update: ReplyUpdate | None = first
        send, accepted = scope["send_body"], Headers(scope=scope).get("accept", "")
        failure, ids = None, self.cursor and _EventIds(self.cursor, self.renderer, accepted)
        async with Watchdog.of(UNREAD_SECONDS) as unread:
            try:
                while update is not None:
                    body = self.renderer.stream(update)
                    body = ids.add(body, is_final=update.route is not None) if ids else body
                    with unread:
                        await send({"type": "http.response.body", "body": body, "more_body": True})
                    update = await anext(self.updates, None)
                await self.renderer.finish()
            except RequestError as error:
                failure = self.error_body(error)
            end = self.renderer.end_stream(failure)
            end = ids.add(end, is_final=True) if ids and not failure else end
            with unread:
                await send({"type": "http.response.body", "body": end, "more_body": False})


class _EventIds:
    """Gives each event its resume point, and drops those that a client has had before.

    Many programs, such as vLLM's load generator, take all of an unnamed event for its data. There
    the point is a field of the data, unless the client has asked for server-sent events by name.
    """

    def __init__(self, cursor: StreamCursor, renderer: ReplyRenderer, accepted: str) -> None:
        self._reads_ids = "text/event-stream" in accepted
        self._cursor = cursor
        self._before = self._within = self._had = 0  # events: before an update, and of it
        if start := cursor.start:
            self._before, self._had = start.events, start.cut.events if start.cut else 0
            renderer.count_from(start.events)

    def add(self, body: bytes, is_final: bool) -> bytes:
        """What ends a stream counts as more events of its last update."""
        *events, rest = body.split(b"\n\n")
        parts, total = [], self._within + len(events)
        for event in events:
            self._within += 1
            if event == _DONE:
                parts.append(event + b"\n\n")
            elif self._within > self._had:
                is_whole = self._within == total and not is_final
                where = (self._before + total, 0) if is_whole else (self._before, self._within)
                point = self._cursor.point(*where)
                if self._reads_ids or not event.startswith(b"data: {"):
                    parts.append(b"%b\nid: %b\n\n" % (event, point))
                else:
                    parts.append(b'%b,"resume_point":"%b"}\n\n' % (event[:-1], point))
        if not is_final:
            self._before, self._within, self._had = self._before + total, 0, 0
        return b"".join(parts) + rest


def server_sent_event(content: object) -> bytes:
    data = encode(content)
    if not data.isascii():
        # Clients that split with Python's `splitlines`, as httpx does, end a line at these too.
        for character in "\x85\u2028\u2029":
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return b"data: %b\n\n" % data
