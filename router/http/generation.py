"""Sends a generation over HTTP, and cancels it if the client leaves."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass

from msgspec import Struct
from msgspec.json import encode
from starlette.types import Receive, Scope, Send

from splitserve.common.base.errors import RequestError
from splitserve.common.base.tasks import Watchdog, alongside
from splitserve.router.core.events import ReplyUpdate
from splitserve.router.http.bodies import json_response
from splitserve.router.http.errors import error_response
from splitserve.router.pipeline.router import UNREAD_SECONDS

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
                if self.stream:
                    await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
                    await self._send_events(first, scope["send_body"])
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

    async def _send_events(self, first: ReplyUpdate, send: Send) -> None:
        update: ReplyUpdate | None = first
        failure = None
        async with Watchdog.of(UNREAD_SECONDS) as unread:
            try:
                while update is not None:
                    body = self.renderer.stream(update)
                    with unread:
                        await send({"type": "http.response.body", "body": body, "more_body": True})
                    update = await anext(self.updates, None)
                await self.renderer.finish()
            except RequestError as error:
                failure = self.error_body(error)
            end = self.renderer.end_stream(failure)
            with unread:
                await send({"type": "http.response.body", "body": end, "more_body": False})


def server_sent_event(content: object) -> bytes:
    data = encode(content)
    if not data.isascii():
        # Clients that split with Python's `splitlines`, as httpx does, end a line at these too.
        for character in "\x85\u2028\u2029":
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return b"data: %b\n\n" % data
