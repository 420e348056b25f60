"""The two ways to ask a server for a reply."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Annotated, Any

import msgspec

from splitserve.client import AsyncClient
from splitserve.common.base.errors import RequestError, UnavailableError
from splitserve.common.base.extras import require_extra
from splitserve.load.settings import ServeSettings

# Takes a prompt, the length of its reply, and what to call whenever tokens arrive. Returns how
# many did, or raises `RequestError`.
Ask = Callable[[list[int], int, Callable[[], None]], Awaitable[int]]


@contextlib.asynccontextmanager
async def connected(settings: ServeSettings) -> AsyncIterator[Ask]:
    scheme, _, address = settings.url.partition("://")
    name, key = settings.served_model_name, settings.api_key
    if scheme.startswith("grpc"):
        async with AsyncClient(address, model=name, api_key=key, tls=scheme == "grpcs") as client:
            await client.tokenize("a")  # so that a wrong address is one error, and not a run
            yield partial(_over_grpc, client)
        return
    require_extra("bench", "a load over HTTP")
    import aiohttp

    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {key}"} if key else {},
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=settings.request_timeout),
    ) as session:
        server = _OpenAi(session, settings.url.rstrip("/").removesuffix("/v1"), aiohttp.ClientError)
        yield partial(server.complete, name or await server.first_model())


async def _over_grpc(
    client: AsyncClient, prompt: list[int], tokens: int, on_tokens: Callable[[], None]
) -> int:
    count = 0
    async with client.stream(prompt, max_tokens=tokens, temperature=0, ignore_eos=True) as stream:
        async for delta in stream:
            if delta.token_ids:
                count += len(delta.token_ids)
                on_tokens()
    return count


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: Annotated[list[_Model], msgspec.Meta(min_length=1)]


class _Choice(msgspec.Struct):
    text: str | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _OpenAi:
    def __init__(self, session: Any, url: str, failure: type[Exception]) -> None:
        self._session = session
        self._url = url
        self._failure = failure

    async def first_model(self) -> str:
        async with self._answer("GET", "models") as response:
            return msgspec.json.decode(await response.read(), type=_Models).data[0].id

    async def complete(
        self, model: str, prompt: list[int], tokens: int, on_tokens: Callable[[], None]
    ) -> int:
        body = {"model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        messages, counted, finished = 0, None, False
        async with self._answer("POST", "completions", body) as response:
            async for line in response.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                chunk = msgspec.json.decode(line[5:], type=_Chunk)
                if chunk.error:
                    raise RequestError(_message(chunk.error))
                if chunk.usage and chunk.usage.completion_tokens is not None:
                    counted = chunk.usage.completion_tokens
                for choice in chunk.choices or ():
                    finished = finished or bool(choice.finish_reason)
                    # A token may have no text, and the end may come in a message of its own.
                    if choice.text or not finished or not messages:
                        messages += 1
                        on_tokens()
            if not finished:
                raise RequestError("the stream ended without a finish reason")
            return messages if counted is None else counted

    @contextlib.asynccontextmanager
    async def _answer(self, method: str, route: str, body: object = None) -> AsyncIterator[Any]:
        url = f"{self._url}/v1/{route}"
        try:
            async with self._session.request(method, url, json=body) as response:
                if response.status != 200:
                    text = await response.text(errors="replace")
                    with contextlib.suppress(msgspec.DecodeError):
                        text = _message(msgspec.json.decode(text, type=_Chunk).error or text)
                    raise RequestError(f"{response.status}: {text:.200}")
                yield response
        except (self._failure, TimeoutError) as error:
            raise UnavailableError(f"no answer from {url} ({str(error) or 'timed out'})") from None
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise RequestError(f"{url} does not answer as OpenAI's API does") from None


def _message(error: object) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)
