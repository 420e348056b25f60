"""`LLM` and `AsyncLLM`."""

import asyncio
import os
import random
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, Self, Unpack

from splitserve.client import requests
from splitserve.client.async_api import AsyncApi
from splitserve.client.options import ChatOptions, Conversation, Options, Prompt, TokenizeOptions
from splitserve.client.record import Record
from splitserve.from_vllm.inputs import (
    Params,
    TextPrompt,
    TokensPrompt,
    options_for_each,
    text_of,
    unwrap_prompt,
)
from splitserve.from_vllm.outputs import RequestOutput
from splitserve.offline.batch import run_batch
from splitserve.offline.engine import LocalEngine, Weights
from splitserve.offline.settings import read_settings
from splitserve.offline.thread import EngineThread
from splitserve.protos.v1.inference_pb2 import DetokenizeRequest, TokenizeRequest
from splitserve.router.pipeline.orders import Mode

_AnyPrompt = Prompt | TextPrompt | TokensPrompt


class LLM:
    """The engine in this process, for batches. Threads may share one.

    `settings` are the engine flags of `splitserve serve`, such as `tp=2` or `max_num_seqs=64`.
    With a `seed`, the prompts that have none of their own get the same replies on every run.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, seed: int | None = None, **settings: Any
    ) -> None:
        self._seeds = random.Random(seed)
        self._thread = EngineThread(*read_settings(model, settings))
        weakref.finalize(self, self._thread.close)
        try:
            self._thread.loaded.result()
        except BaseException:
            self.close()
            raise
        assert self._thread.engine is not None
        self._tokenizer = self._thread.engine.tokenizer

    def generate(
        self,
        prompts: _AnyPrompt | Iterable[_AnyPrompt],
        sampling_params: Params = None,
        *,
        progress: bool = True,
        use_tqdm: bool = True,
        **options: Unpack[Options],
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. A prompt that fails has its `error` set.

        `sampling_params` are for all the prompts or for each, and `options` win over them.
        """
        inputs, shown = _several(prompts, Integral), progress and use_tqdm
        return self._run(_completion_call, inputs, sampling_params, options, shown)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: Params = None,
        *,
        progress: bool = True,
        use_tqdm: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """As `generate`, with the assistant's next turn in each conversation."""
        inputs, shown = _several(messages, Mapping), progress and use_tqdm
        return self._run(requests.chat_call, inputs, sampling_params, options, shown)

    def tokenize(self, text: Conversation, **options: Unpack[TokenizeOptions]) -> list[int]:
        """The prompt that `generate` would make of a text, or `chat` of a list of messages."""
        request = requests.tokenize_request(text, options)
        return self._thread.submit(lambda engine: engine.tokenize(request)).result()

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """Special tokens are included."""
        request = requests.detokenize_request(token_ids)
        return self._thread.submit(lambda engine: engine.detokenize(request)).result()

    def load_lora_adapter(
        self, name: str, path: str | os.PathLike[str], *, load_inplace: bool = False
    ) -> None:
        """Takes a folder or a hub id. Requests can then give `lora=name`."""
        self._thread.submit(lambda e: e.load_adapter(name, os.fspath(path), load_inplace)).result()

    def unload_lora_adapter(self, name: str) -> None:
        """Open requests keep it."""
        self._thread.submit(lambda engine: engine.unload_adapter(name)).result()

    def update_weights(self, weights: Weights, mode: Mode = "wait") -> str:
        """Returns their version. Open requests finish first, keep going under them, or abort."""
        return self._thread.submit(lambda e: e.update_weights(weights, mode)).result()

    def reset_prefix_cache(self) -> None:
        """Forgets all that no open request is using."""
        self._thread.submit(LocalEngine.reset_prefix_cache).result()

    def pause(self, mode: Mode = "keep") -> None:
        """Open requests wait for `resume`, unless they are to finish or abort. New ones fail."""
        self._thread.submit(lambda engine: engine.pause(mode)).result()

    def suspend(self) -> None:
        """Gives the cache's memory back. Open requests wait for `resume`, and new ones fail."""
        self._thread.submit(LocalEngine.suspend).result()

    def resume(self) -> None:
        """Ends a pause or a suspension, and goes on with the open requests."""
        self._thread.submit(LocalEngine.resume).result()

    sleep, wake_up = suspend, resume  # as vLLM names them

    def close(self) -> None:
        """Frees the memory and stops the other ranks. Open requests end with `UnavailableError`."""
        self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self,
        make_call: Callable[[Any, Mapping[str, Any]], requests.Call],
        inputs: list[Any],
        params: Params,
        options: Mapping[str, Any],
        progress: bool,
    ) -> list[RequestOutput]:
        overriding = {name: value for name, value in options.items() if value is not None}
        each = [
            {**options, "seed": self._seeds.getrandbits(63), **own, **overriding}
            for own in options_for_each(params, len(inputs))
        ]

        def call_for(number: int) -> requests.Call:
            return make_call(inputs[number], each[number] | {"return_prompt_token_ids": True})

        results = run_batch(self._thread, range(len(inputs)), call_for, progress)
        is_chat, decode = make_call is requests.chat_call, self._tokenizer.decode
        return [
            RequestOutput.of(
                result,
                decode(result.choices[0].prompt_token_ids) if is_chat else text_of(given),
                decode,
                own,
            )
            for result, given, own in zip(results, inputs, each, strict=True)
        ]


class AsyncLLM(AsyncApi):
    """As `LLM`, with the methods of `AsyncClient`.

    It loads in the background. `async with` waits for that, as does the first request.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._thread = EngineThread(*read_settings(model, settings))
        weakref.finalize(self, self._thread.close)

    async def load_lora_adapter(
        self, name: str, path: str | os.PathLike[str], *, load_inplace: bool = False
    ) -> None:
        """As `LLM.load_lora_adapter`."""
        work = self._thread.submit(lambda e: e.load_adapter(name, os.fspath(path), load_inplace))
        await asyncio.wrap_future(work)

    async def unload_lora_adapter(self, name: str) -> None:
        """As `LLM.unload_lora_adapter`."""
        await asyncio.wrap_future(self._thread.submit(lambda engine: engine.unload_adapter(name)))

    async def update_weights(self, weights: Weights, mode: Mode = "wait") -> str:
        """As `LLM.update_weights`."""
        work = self._thread.submit(lambda e: e.update_weights(weights, mode))
        return await asyncio.wrap_future(work)

    async def reset_prefix_cache(self) -> None:
        """As `LLM.reset_prefix_cache`."""
        await asyncio.wrap_future(self._thread.submit(LocalEngine.reset_prefix_cache))

    async def pause(self, mode: Mode = "keep") -> None:
        """As `LLM.pause`."""
        await asyncio.wrap_future(self._thread.submit(lambda engine: engine.pause(mode)))

    async def suspend(self) -> None:
        """As `LLM.suspend`."""
        await asyncio.wrap_future(self._thread.submit(LocalEngine.suspend))

    async def resume(self) -> None:
        """As `LLM.resume`."""
        await asyncio.wrap_future(self._thread.submit(LocalEngine.resume))

    sleep, wake_up = suspend, resume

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


def _completion_call(prompt: _AnyPrompt, options: Mapping[str, Any]) -> requests.Call:
    unwrapped, own = unwrap_prompt(prompt)
    return requests.completion_call(unwrapped, {**options, **own})


def _several(given: Any, part_of_one: type) -> list[Any]:
    """A string is a batch of one, and so is a list of token ids or of messages."""
    if isinstance(given, str | bytes | Mapping):
        return [given]
    items = list(given.tolist() if hasattr(given, "tolist") else given)
    return [items] if items and all(isinstance(item, part_of_one) for item in items) else items
