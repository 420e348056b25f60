"""Sends a generation over HTTP, and cancels it if the client leaves."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from splitserve.common.errors import RequestError
from splitserve.protos.v1.inference_pb2 import GenerateResponse
from splitserve.router.openai.errors import error_json, error_response
from splitserve.router.openai.replies import Json, Reply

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
        async with asyncio.TaskGroup() as group:
            responding = group.create_task(self._respond(scope, receive, send))
            # The server also reports a disconnect once the response is complete.
            while (await receive())["type"] != "http.disconnect":
                pass
            responding.cancel()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._generation):
            try:
                first = await anext(self._generation)
                if self._stream:
                    await self._send_events(first, send)
                    return
                whole = self._reply.whole(await self._collect(first))
                response = Response(to_json(whole), media_type="application/json")
            except RequestError as error:
                response = error_response(error)
        await response(scope, receive, send)

    async def _collect(self, whole: GenerateResponse) -> GenerateResponse:
        texts = [whole.text]
        async for response in self._generation:
            texts.append(response.text)
            whole.MergeFrom(response)
        whole.text = "".join(texts)
        return whole

    async def _send_events(self, first: GenerateResponse, send: Send) -> None:
        async def write(events: list[Json]) -> None:
            body = b"".join(b"data: %b\n\n" % to_json(event) for event in events)
            await send({"type": "http.response.body", "body": body, "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM_HEADERS})
        await write(self._reply.chunks(first))
        try:
            async for response in self._generation:
                await write(self._reply.chunks(response))
        except RequestError as error:
            await write([error_json(error)])
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
