"""The methods that `AsyncClient` and `AsyncLLM` have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Self, Unpack

from splitserve.client import requests
from splitserve.client.options import ChatOptions, Conversation, Options, Prompt, TokenizeOptions
from splitserve.client.record import Record
from splitserve.client.results import Result
from splitserve.client.streams import AsyncStream
from splitserve.protos.v1.inference_pb2 import DetokenizeRequest, TokenizeRequest


class AsyncApi(ABC):
    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Result:
        """Continues a text or some token ids. Cancelling the task cancels the request."""
        return await self.stream(prompt, **options).result()

    async def chat(self, messages: Conversation, **options: Unpack[ChatOptions]) -> Result:
        """The assistant's next turn. Cancelling the task cancels the request."""
        return await self.stream_chat(messages, **options).result()

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncStream:
        """Starts `generate`, and returns at once."""
        return AsyncStream(partial(self._generate, requests.completion_call(prompt, options)))

    def stream_chat(self, messages: Conversation, **options: Unpack[ChatOptions]) -> AsyncStream:
        """Starts `chat`, and returns at once."""
        return AsyncStream(partial(self._generate, requests.chat_call(messages, options)))

    async def tokenize(self, text: Conversation, **options: Unpack[TokenizeOptions]) -> list[int]:
        """The prompt that `generate` would make of a text, or `chat` of a list of messages."""
        return await self._tokenize(requests.tokenize_request(text, options))

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        """Special tokens are included."""
        return await self._detokenize(requests.detokenize_request(token_ids))

    @abstractmethod
    async def close(self) -> None: ...

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @abstractmethod
    async def _generate(self, call: requests.Call, record: Record) -> None: ...

    @abstractmethod
    async def _tokenize(self, request: TokenizeRequest) -> list[int]: ...

    @abstractmethod
    async def _detokenize(self, request: DetokenizeRequest) -> str: ...
