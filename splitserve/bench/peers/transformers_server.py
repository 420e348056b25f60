"""`transformers`' `generate` behind as much of OpenAI's API as the load generator asks for.

Requests of one shape that are waiting together run as one batch, in the faster of two dtypes.
Usage: python -m splitserve.bench.peers.transformers_server PORT THREADS MODEL [REVISION]
"""

import asyncio
import json
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from aiohttp import web

_GATHERING_SECONDS = 0.02  # for streams that start together


@dataclass(slots=True)
class _Job:
    prompt: list[int]
    tokens: int
    output: asyncio.Queue[int] = field(default_factory=asyncio.Queue)


class _Server:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._waiting: list[_Job] = []
        self._turn = asyncio.Lock()

    async def models(self, request: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": str(self._model.dtype)}]})

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        self._waiting.append(job := _Job(body["prompt"], body["max_tokens"]))
        await (response := web.StreamResponse()).prepare(request)
        async with asyncio.TaskGroup() as group:
            group.create_task(self._run_batch(job))
            for left in reversed(range(job.tokens)):
                text = str(await job.output.get())
                chunk = {"choices": [{"text": text, "finish_reason": None if left else "length"}]}
                await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
        return response

    async def _run_batch(self, first: _Job) -> None:
        loop = asyncio.get_running_loop()
        async with self._turn:
            if first not in self._waiting:
                return
            if first.tokens > 1:
                await asyncio.sleep(_GATHERING_SECONDS)
            shape = len(first.prompt), first.tokens
            jobs = [job for job in self._waiting if (len(job.prompt), job.tokens) == shape]
            self._waiting = [job for job in self._waiting if job not in jobs]

            def deliver(tokens: list[int]) -> None:
                for job, token in zip(jobs, tokens, strict=True):
                    loop.call_soon_threadsafe(job.output.put_nowait, token)

            prompts = [job.prompt for job in jobs]
            await asyncio.to_thread(_generate, self._model, prompts, first.tokens, deliver)


def _answerer(model: Any, processor: Any) -> Callable[[web.Request], Awaitable[web.Response]]:
    """Of chats with images, whose time includes preparing those."""

    async def answer(request: web.Request) -> web.Response:
        body = await request.json()
        inputs = processor.apply_chat_template(
            body["messages"],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(dtype=model.dtype)
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=body["max_tokens"])
        return web.json_response({"usage": {"total_tokens": tokens.shape[1]}})

    return answer


def _generate(
    model: Any, prompts: list[list[int]], tokens: int, on_step: Callable[[list[int]], object]
) -> None:
    def put(ids: torch.Tensor) -> None:
        if ids.ndim == 1:  # or it is the prompts
            on_step(ids.tolist())

    ids = torch.tensor(prompts)
    with torch.inference_mode():
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            pad_token_id=0,
            streamer=SimpleNamespace(put=put, end=lambda: None),
        )


def _seconds(model: Any) -> float:
    for _ in range(2):  # the first warms up
        started = time.perf_counter()
        _generate(model, [[1] * 64], 8, len)
    return time.perf_counter() - started


def main(port: str, threads: str, model: str, revision: str | None = None) -> None:
    torch.set_num_threads(int(threads))
    sees = hasattr(
        transformers.AutoConfig.from_pretrained(model, revision=revision), "vision_config"
    )
    kind: Any = (
        transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    )
    load = partial(kind.from_pretrained, model, revision=revision)
    server = _Server(fastest := min((load(dtype=d) for d in ("float32", "bfloat16")), key=_seconds))
    routes = [web.get("/v1/models", server.models), web.post("/v1/completions", server.complete)]
    if sees:
        processors: Any = transformers.AutoProcessor
        answer = _answerer(fastest, processors.from_pretrained(model, revision=revision))
        routes.append(web.post("/v1/chat/completions", answer))
    (app := web.Application(client_max_size=2**26)).add_routes(routes)
    web.run_app(app, host="127.0.0.1", port=int(port))


if __name__ == "__main__":
    main(*sys.argv[1:])
