"""A client for each API that does no more than count messages, so that it outruns the router."""

from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

import aiohttp
import grpc

from splitserve.bench.settings import StreamApi
from splitserve.common.base.addresses import Endpoints
from splitserve.common.base.errors import FatalError
from splitserve.protos.v1.inference_pb2 import GenerateRequest, SamplingParams

# Takes a prompt, the length of its reply, and what to call with each count of new messages.
Ask = Callable[[str, int, Callable[[int], None]], Coroutine[None, None, None]]

_END_OF_EVENT = b"\n\n"
_IN_A_WHOLE_REPLY = b'"decode_worker"'


class _HttpApi(NamedTuple):
    path: str
    prompt_field: str
    length_field: str
    in_each_message: bytes  # that has text, and in no other


_HTTP_APIS = {
    "completions": _HttpApi("/v1/completions", "prompt", "max_tokens", b'"text":"'),
    "chat": _HttpApi("/v1/chat/completions", "messages", "max_tokens", b'"content":"'),
    "responses": _HttpApi("/v1/responses", "input", "max_output_tokens", b'"delta":"'),
    "messages": _HttpApi("/v1/messages", "messages", "max_tokens", b'"text_delta"'),
}


@asynccontextmanager
async def connected(api: StreamApi, endpoints: Endpoints, model: str) -> AsyncIterator[Ask]:
    if api == "grpc":
        async with grpc.aio.insecure_channel(endpoints.grpc) as channel:
            yield partial(_over_grpc, channel.unary_stream("/splitserve.v1.Inference/Generate"))
        return
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(endpoints.http, connector=connector, timeout=timeout) as http:
        yield partial(_over_http, http, _HTTP_APIS[api], model)


async def _over_grpc(
    generate: "grpc.aio.UnaryStreamMultiCallable[bytes, bytes]",
    prompt: str,
    tokens: int,
    count: Callable[[int], None],
) -> None:
    request = GenerateRequest(prompt=prompt, sampling=SamplingParams(max_tokens=tokens))
    async for _ in generate(request.SerializeToString()):
        count(1)


async def _over_http(
    http: aiohttp.ClientSession,
    api: _HttpApi,
    model: str,
    prompt: str,
    tokens: int,
    count: Callable[[int], None],
) -> None:
    given = prompt if api.prompt_field == "prompt" else [{"role": "user", "content": prompt}]
    body = {"model": model, "stream": True, api.prompt_field: given, api.length_field: tokens}
    unread, is_whole = b"", False
    async with http.post(api.path, json=body) as response:
        async for piece in response.content.iter_any():
            events, _, unread = (unread + piece).rpartition(_END_OF_EVENT)
            count(events.count(api.in_each_message))
            is_whole = is_whole or _IN_A_WHOLE_REPLY in events
    if not is_whole:
        raise FatalError(f"a reply of {api.path} broke off ({response.status} {unread[:200]!r}).")
