"""Clients of a router's gRPC port."""

import asyncio
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, Unpack

import grpc

from splitserve.client import requests
from splitserve.client.async_api import AsyncApi
from splitserve.client.connection import Connection
from splitserve.client.errors import statuses_as_errors
from splitserve.client.options import ChatOptions, Conversation, Options, Prompt, TokenizeOptions
from splitserve.client.record import Record
from splitserve.client.results import Result
from splitserve.client.resumption import PAUSE_SECONDS, Resumption
from splitserve.client.streams import Stream
from splitserve.common.base.errors import UnavailableError
from splitserve.protos.v1.inference_pb2 import DetokenizeRequest, GenerateResponse, TokenizeRequest


class Client(Connection):
    """Threads may share one. It connects with its first call.

    `model` defaults to the router's first, and `api_key` to $SPLITSERVE_API_KEY. `tls` is True for
    a certificate from a public authority, or else that authority's PEM file. `timeout` is for the
    calls that give none. A reply whose router is lost goes on at whichever router answers at the
    address within `resume_timeout` seconds.
    """

    _grpc = grpc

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
        with statuses_as_errors(self._address):
            return list(self._call("Tokenize", request).token_ids)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """Special tokens are included."""
        request = requests.detokenize_request(token_ids)
        with statuses_as_errors(self._address):
            return str(self._call("Detokenize", request).text)

    def close(self) -> None:
        """Open requests end with `UnavailableError`."""
        with self._lock:
            self._is_closed = True
        if self._channel is not None:
            self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self, call: requests.Call) -> Stream:
        resumption = Resumption(call, self._timeout, self._resume_timeout)
        rpc: Any = self._call("Generate", *resumption.next_call())
        cancelled = threading.Event()

        def cancel() -> None:
            cancelled.set()
            rpc.cancel()

        def read() -> Iterator[GenerateResponse]:
            nonlocal rpc
            with statuses_as_errors(self._address):
                while not cancelled.is_set():
                    try:
                        for response in rpc:
                            resumption.note(response)
                            yield response
                        return
                    except grpc.RpcError as status:
                        if resumption.is_complete:
                            return
                        if not resumption.goes_on(status) or cancelled.wait(PAUSE_SECONDS):
                            raise
                    rpc = self._call("Generate", *resumption.next_call())
                rpc.cancel()

        return Stream(read(), cancel)


class AsyncClient(Connection, AsyncApi):
    """As `Client`, for asyncio. It belongs to the event loop of its first call."""

    _grpc = grpc.aio

    async def close(self) -> None:
        """Open requests end with `UnavailableError`."""
        self._is_closed = True
        if self._channel is not None:
            await self._channel.close(None)

    async def _generate(self, call: requests.Call, record: Record) -> None:
        resumption = Resumption(call, self._timeout, self._resume_timeout)
        with self._errors():
            while not resumption.is_complete:
                rpc = self._call("Generate", *resumption.next_call())
                try:
                    async for response in rpc:
                        resumption.note(response)
                        record.add(response)
                    return
                except grpc.RpcError as status:
                    if not (resumption.is_complete or resumption.goes_on(status)):
                        raise
                finally:
                    rpc.cancel()
                await asyncio.sleep(PAUSE_SECONDS)

    async def _tokenize(self, request: TokenizeRequest) -> list[int]:
        with self._errors():
            return list((await self._call("Tokenize", request)).token_ids)

    async def _detokenize(self, request: DetokenizeRequest) -> str:
        with self._errors():
            return str((await self._call("Detokenize", request)).text)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            with statuses_as_errors(self._address):
                yield
        except asyncio.CancelledError:
            # gRPC raises this for a closed channel too, and not only for a cancelled task.
            if (task := asyncio.current_task()) is None or task.cancelling():
                raise
            raise UnavailableError("the client is closed") from None
