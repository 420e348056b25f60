"""`LLM` and `AsyncLLM`."""

import asyncio
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any, Self, Unpack

from splitserve.client import requests
from splitserve.client.async_api import AsyncApi
from splitserve.client.options import ChatOptions, Conversation, Options, Prompt, TokenizeOptions
from splitserve.client.record import Record
from splitserve.client.results import Result
from splitserve.offline.batch import run_batch
from splitserve.offline.engine import LocalEngine
from splitserve.offline.settings import read_settings
from splitserve.offline.thread import EngineThread
from splitserve.protos.v1.inference_pb2 import DetokenizeRequest, TokenizeRequest


class LLM:
    """The engine in this process, for batches. Threads may share one.

    `settings` are the engine flags of `splitserve up`, such as `tp=2` or `kv_cache_gb=4`.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._thread = EngineThread(*read_settings(model, settings))
        weakref.finalize(self, self._thread.close)
        try:
            self._thread.loaded.result()
        except BaseException:
            self.close()
            raise

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        progress: bool = True,
        **options: Unpack[Options],
    ) -> list[Result]:
        """One result for each prompt, in order. A prompt that fails has its `error` set."""
        call_for = partial(requests.completion_call, options=options)
        return run_batch(self._thread, _several(prompts, Integral), call_for, progress)

    def chat(
        self,
        conversations: Conversation | Iterable[Conversation],
        *,
        progress: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[Result]:
        """As `generate`, with the assistant's next turn in each conversation."""
        call_for = partial(requests.chat_call, options=options)
        return run_batch(self._thread, _several(conversations, Mapping), call_for, progress)

    def tokenize(self, text: Conversation, **options: Unpack[TokenizeOptions]) -> list[int]:
        """The prompt that `generate` would make of a text, or `chat` of a list of messages."""
        request = requests.tokenize_request(text, options)
        return self._thread.submit(lambda engine: engine.tokenize(request)).result()

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """Special tokens are included."""
        request = requests.detokenize_request(token_ids)
        return self._thread.submit(lambda engine: engine.detokenize(request)).result()

    def suspend(self) -> None:
        """Gives the cache's memory back. Open requests wait for `resume`, and new ones fail."""
        self._thread.submit(LocalEngine.suspend).result()

    def resume(self) -> None:
        """Takes the memory again, and goes on with the open requests."""
        self._thread.submit(LocalEngine.resume).result()

    def close(self) -> None:
        """Frees the memory and stops the other ranks. Open requests end with `UnavailableError`."""
        self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncLLM(AsyncApi):
    """As `LLM`, with the methods of `AsyncClient`.

    It loads in the background. `async with` waits for that, as does the first request.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._thread = EngineThread(*read_settings(model, settings))
        weakref.finalize(self, self._thread.close)

    async def suspend(self) -> None:
        """As `LLM.suspend`."""
        await asyncio.wrap_future(self._thread.submit(LocalEngine.suspend))

    async def resume(self) -> None:
        """As `LLM.resume`."""
        await asyncio.wrap_future(self._thread.submit(LocalEngine.resume))

    async def close(self) -> None:
        """Frees the memory and stops the other ranks. Open requests end with `UnavailableError`."""
        await asyncio.to_thread(self._thread.close)

    async def __aenter__(self) -> Self:
        try:
            await asyncio.wrap_future(self._thread.loaded)
        except BaseException:
            await self.close()
            raise
        return self

    async def _generate(self, call: requests.Call, record: Record) -> None:
        await asyncio.wrap_future(self._thread.submit(lambda engine: engine.generate(call, record)))

    async def _tokenize(self, request: TokenizeRequest) -> list[int]:
        return await asyncio.wrap_future(self._thread.submit(lambda e: e.tokenize(request)))

    async def _detokenize(self, request: DetokenizeRequest) -> str:
        return await asyncio.wrap_future(self._thread.submit(lambda e: e.detokenize(request)))


def _several(given: Any, part_of_one: type) -> list[Any]:
    """A string is a batch of one, and so is a list of token ids or of messages."""
    if isinstance(given, str | bytes | Mapping):
        return [given]
    items = list(given.tolist() if hasattr(given, "tolist") else given)
    return [items] if items and all(isinstance(item, part_of_one) for item in items) else items
