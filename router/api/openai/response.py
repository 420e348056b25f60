"""Sends a generation over HTTP, and cancels it if the client leaves."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from splitserve.common.base.errors import RequestError
from splitserve.common.base.tasks import Watchdog, alongside
from splitserve.protos.v1.inference_pb2 import GenerateResponse
from splitserve.router.api.openai.errors import error_json, error_response
from splitserve.router.api.openai.replies import Reply
from splitserve.router.core.json_input import Json
from splitserve.router.pipeline.router import UNREAD_SECONDS

_EVENT_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class GenerationResponse(Response):
    """Headers wait for the first token, so that an early failure gets its proper status."""

    def __init__(
        self, generation: AsyncGenerator[GenerateResponse, None], reply: Reply, stream: bool
    ) -> None:
        super().__init__()
        self._generation = generation
        self._reply = reply
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Leaving an unread response unfinished makes the server close the connection.
        with suppress(TimeoutError):
            async with alongside(self._respond(scope, receive, send)):
                # The server also reports a disconnect once the response is complete.
                while (await receive())["type"] != "http.disconnect":
                    pass

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._generation):
            try:
                first = await anext(self._generation)
                if self._stream:
                    await self._send_events(first, send)
                    return
                response = Response(await self._collect(first), media_type="application/json")
            except RequestError as error:
                response = error_response(error)
        await response(scope, receive, send)

    async def _collect(self, first: GenerateResponse) -> bytes:
        self._reply.collect(last := first)
        async for last in self._generation:
            self._reply.collect(last)
        return encode(self._reply.whole(last))

    async def _send_events(self, first: GenerateResponse, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM_HEADERS})
        response: GenerateResponse | None = first
        end = b"data: [DONE]\n\n"
        async with Watchdog.of(UNREAD_SECONDS) as unread:
            try:
                while response is not None:
                    body = b"".join(map(_event, self._reply.chunks(response)))
                    with unread:
                        await send({"type": "http.response.body", "body": body, "more_body": True})
                    response = await anext(self._generation, None)
            except RequestError as error:
                end = _event(error_json(error)) + end
            with unread:
                await send({"type": "http.response.body", "body": end, "more_body": False})


def _event(content: Json) -> bytes:
    data = encode(content)
    if not data.isascii():
        # Clients that split with Python's `splitlines`, as httpx does, end a line at these too.
        for character in "\x85\u2028\u2029":
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return b"data: %b\n\n" % data
