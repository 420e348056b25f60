"""Clients of a router's gRPC port."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self, Unpack

import grpc

from splitserve.client import requests
from splitserve.client.async_api import AsyncApi
from splitserve.client.errors import statuses_as_errors
from splitserve.client.options import ChatOptions, Conversation, Options, Prompt, TokenizeOptions
from splitserve.client.record import Record
from splitserve.client.results import Result
from splitserve.client.streams import Stream
from splitserve.client.target import Target, TlsOption
from splitserve.common.base.errors import UnavailableError
from splitserve.protos.v1.inference_pb2 import DetokenizeRequest, GenerateResponse, TokenizeRequest
from splitserve.protos.v1.inference_pb2_grpc import InferenceStub

_DEFAULT_ADDRESS = "127.0.0.1:50051"


class Client:
    """Threads may share one. It connects with its first call.

    `model` defaults to the router's first, and `api_key` to $SPLITSERVE_API_KEY. `tls` is True for
    a certificate from a public authority, or else that authority's PEM file. `timeout` is for the
    calls that give none.
    """

    def __init__(
        self,
        address: str = _DEFAULT_ADDRESS,
        *,
        model: str | None = None,
        api_key: str | None = None,
        tls: TlsOption = False,
        timeout: float | None = None,
    ) -> None:
        self._target = Target(address, model, api_key, tls, timeout)
        self._channel: grpc.Channel = self._target.open_channel(grpc)
        self._stub = InferenceStub(self._channel)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Result:
        """Continues a text or some token ids."""
        return self.stream(prompt, **options).result()

    def chat(self, messages: Conversation, **options: Unpack[ChatOptions]) -> Result:
        """The assistant's next turn."""
        return self.stream_chat(messages, **options).result()

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Starts `generate`, and returns at once."""
        return self._open(requests.completion_call(prompt, options))

    def stream_chat(self, messages: Conversation, **options: Unpack[ChatOptions]) -> Stream:
        """Starts `chat`, and returns at once."""
        return self._open(requests.chat_call(messages, options))

    def tokenize(self, text: Conversation, **options: Unpack[TokenizeOptions]) -> list[int]:
        """The prompt that `generate` would make of a text, or `chat` of a list of messages."""
        request = requests.tokenize_request(text, options)
        with statuses_as_errors(self._target.address):
            return list(self._target.call(self._stub.Tokenize, request).token_ids)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """Special tokens are included."""
        request = requests.detokenize_request(token_ids)
        with statuses_as_errors(self._target.address):
            return str(self._target.call(self._stub.Detokenize, request).text)

    def close(self) -> None:
        """Open requests end with `UnavailableError`."""
        self._target.is_closed = True
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self, call: requests.Call) -> Stream:
        rpc = self._target.call(self._stub.Generate, call.request, call.timeout)
        return Stream(self._read(rpc), rpc.cancel)

    def _read(self, rpc: Iterator[GenerateResponse]) -> Iterator[GenerateResponse]:
        with statuses_as_errors(self._target.address):
            yield from rpc


class AsyncClient(AsyncApi):
    """As `Client`, for asyncio. It belongs to the event loop of its first call."""

    def __init__(
        self,
        address: str = _DEFAULT_ADDRESS,
        *,
        model: str | None = None,
        api_key: str | None = None,
        tls: TlsOption = False,
        timeout: float | None = None,
    ) -> None:
        self._target = Target(address, model, api_key, tls, timeout)
        self._channel: grpc.aio.Channel | None = None

    async def close(self) -> None:
        """Open requests end with `UnavailableError`."""
        self._target.is_closed = True
        if self._channel is not None:
            await self._channel.close(None)

    @cached_property
    def _stub(self) -> Any:
        """Made late, since a channel binds itself to the loop that is running."""
        self._channel = channel = self._target.open_channel(grpc.aio)
        return InferenceStub(channel)

    async def _generate(self, call: requests.Call, record: Record) -> None:
        rpc = self._target.call(self._stub.Generate, call.request, call.timeout)
        try:
            with self._errors():
                async for response in rpc:
                    record.add(response)
        finally:
            rpc.cancel()

    async def _tokenize(self, request: TokenizeRequest) -> list[int]:
        with self._errors():
            return list((await self._target.call(self._stub.Tokenize, request)).token_ids)

    async def _detokenize(self, request: DetokenizeRequest) -> str:
        with self._errors():
            return str((await self._target.call(self._stub.Detokenize, request)).text)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            with statuses_as_errors(self._target.address):
                yield
        except asyncio.CancelledError:
            # gRPC raises this for a closed channel too, and not only for a cancelled task.
            if (task := asyncio.current_task()) is None or task.cancelling():
                raise
            raise UnavailableError("the client is closed") from None
