"""The client for OpenAI's streamed API, which the terminal chat and the benchmarks share."""

import contextlib
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from http import HTTPStatus
from typing import Any, Self

import aiohttp
import msgspec

from splitserve.common.base.errors import RequestError, UnavailableError

_SILENCE_SECONDS = 600


class ChunkChoice(msgspec.Struct):
    text: str | None = None
    delta: dict[str, Any] = {}
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class Chunk(msgspec.Struct):
    choices: list[ChunkChoice] | None = None
    usage: dict[str, Any] | None = None
    splitserve: dict[str, Any] = {}
    error: Any = None


class OpenAiClient:
    """It fails with `RequestError` only. With no `timeout` for a request, silence has one."""

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        timeout: float | None = None,
        **connection: Any,  # aiohttp's `ssl` and `proxy`
    ) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        self._connection = connection
        silence = None if timeout else _SILENCE_SECONDS
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(timeout, connect=silence, sock_read=silence),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def get(self, route: str, shape: Any = Any) -> Any:
        async with self._answer("GET", route) as response:
            return msgspec.json.decode(await response.read(), type=shape)

    async def stream(self, route: str, body: dict[str, Any]) -> AsyncGenerator[Chunk, None]:
        """Leaving it early closes the connection, which cancels the request."""
        finished = False
        async with self._answer("POST", route, body | {"stream": True}) as response:
            async for line in response.content:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    chunk = msgspec.json.decode(line[5:], type=Chunk)
                    if chunk.error:
                        raise RequestError(_message(chunk.error))
                    for choice in chunk.choices or ():
                        finished = finished or bool(choice.finish_reason)
                    yield chunk
        if not finished:
            raise UnavailableError("the stream ended without a finish reason")

    @contextlib.asynccontextmanager
    async def _answer(self, method: str, route: str, body: object = None) -> AsyncIterator[Any]:
        url = f"{self._url}/v1/{route}"
        try:
            async with self._session.request(method, url, json=body, **self._connection) as answer:
                if answer.status == HTTPStatus.UNAUTHORIZED:
                    raise UnavailableError(f"{url} needs its API key. Give it with --api-key.")
                if answer.status != HTTPStatus.OK:
                    text = await answer.text(errors="replace")
                    with contextlib.suppress(msgspec.DecodeError):
                        text = _message(msgspec.json.decode(text, type=Chunk).error or text)
                    raise RequestError(f"{answer.status}: {text:.500}")
                yield answer
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = str(error) or "timed out"
            raise UnavailableError(f"no answer from {url} ({cause}){_remedy(error)}") from None
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise RequestError(f"{url} does not answer as OpenAI's API does") from None


def _remedy(error: Exception) -> str:
    remedies = {
        ssl.SSLCertVerificationError: "Use a host that its certificate names, and trust its "
        "authority with --tls-ca or SSL_CERT_FILE",
        ssl.SSLError: "If it has no TLS, use http://",
        aiohttp.ClientConnectorError: "Start `splitserve up`, or check the address",
        aiohttp.ServerDisconnectedError: "If it has TLS, use https://",
        aiohttp.ClientResponseError: "It does not speak HTTP/1. Use the router's HTTP port",
    }
    return next((f". {fix}." for kind, fix in remedies.items() if isinstance(error, kind)), "")


def _message(error: object) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)
