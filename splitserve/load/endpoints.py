"""The two ways to ask a server for a reply."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import partial
from typing import Annotated, Any

import msgspec

from splitserve.client import AsyncClient
from splitserve.http_stream import OpenAiClient
from splitserve.load.settings import ServeSettings

# Takes a prompt, the length of its reply, what to call whenever tokens arrive, and any more fields
# of the request. Returns how many tokens came, or raises `RequestError`.
Ask = Callable[[list[int], int, Callable[[], None], Mapping[str, Any]], Awaitable[int]]


@contextlib.asynccontextmanager
async def connected(settings: ServeSettings) -> AsyncIterator[Ask]:
    scheme, _, address = settings.url.partition("://")
    name, key = settings.served_model_name, settings.api_key
    if scheme.startswith("grpc"):
        async with AsyncClient(address, model=name, api_key=key, tls=scheme == "grpcs") as client:
            await client.tokenize("a")  # so that a wrong address is one error, and not a run
            yield partial(_over_grpc, client)
        return
    async with OpenAiClient(settings.url, key, settings.request_timeout) as server:
        yield partial(_over_http, server, name or (await server.get("models", _Models)).data[0].id)


async def _over_grpc(
    client: AsyncClient, prompt: list[int], tokens: int, on_tokens: Callable[[], None], fields: Any
) -> int:
    count = 0
    async with client.stream(
        prompt, max_tokens=tokens, temperature=0, ignore_eos=True, **fields
    ) as stream:
        async for delta in stream:
            if delta.token_ids:
                count += len(delta.token_ids)
                on_tokens()
    return count


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: Annotated[list[_Model], msgspec.Meta(min_length=1)]


async def _over_http(
    server: OpenAiClient,
    model: str,
    prompt: list[int],
    tokens: int,
    on_tokens: Callable[[], None],
    fields: Any,
) -> int:
    body = {"model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    body |= {"ignore_eos": True, "stream_options": {"include_usage": True}, **fields}
    messages, counted, finished = 0, None, False
    async for chunk in server.stream("completions", body):
        if chunk.usage:
            counted = chunk.usage.get("completion_tokens", counted)
        for choice in chunk.choices or ():
            finished = finished or bool(choice.finish_reason)
            # A token may have no text, and the end may come in a message of its own.
            if choice.text or not finished or not messages:
                messages += 1
                on_tokens()
    return counted if isinstance(counted, int) else messages
