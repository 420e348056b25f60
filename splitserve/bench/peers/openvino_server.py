"""OpenVINO GenAI's continuous batching behind as much of OpenAI's API as `bench serve` asks for.

It needs only `openvino-genai` and `aiohttp`, so the Python of another environment can run the file.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
from collections.abc import AsyncIterator
from typing import Any

import numpy as np
import openvino
import openvino_genai
from aiohttp import web

_TURNS_BETWEEN_STEPS = 5  # of the event loop: enough for a new connection to reach its handler


class _Server:
    """Steps run on the event loop, so that no other thread competes with them for the cores."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self._ids = itertools.count()
        self._has_work = asyncio.Event()
        self._stepped = asyncio.Event()

    async def models(self, request: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": "openvino"}]})

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        left, prompt = body["max_tokens"], openvino.Tensor(np.array([body["prompt"]], np.int64))
        config = openvino_genai.GenerationConfig(max_new_tokens=left, ignore_eos=True)
        await (response := web.StreamResponse()).prepare(request)
        handle = self._pipeline.add_request(next(self._ids), prompt, config)
        self._has_work.set()
        try:
            # A request that the cache cannot hold stops early, and the client sees no finish.
            while handle.can_read() or handle.get_status().name == "RUNNING":
                if not handle.can_read():
                    await self._stepped.wait()
                    continue
                for token in (t for output in handle.read().values() for t in output.generated_ids):
                    left -= 1
                    choice = {"text": str(token), "finish_reason": None if left else "length"}
                    await response.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
        finally:
            if left:
                handle.cancel()
        return response

    async def run_steps(self) -> None:
        while await self._has_work.wait():
            self._pipeline.step()
            if not self._pipeline.has_non_finished_requests():
                self._has_work.clear()
            self._stepped.set()
            self._stepped.clear()
            for _ in range(_TURNS_BETWEEN_STEPS):
                await asyncio.sleep(0)


@contextlib.asynccontextmanager
async def _listening(server: _Server, port: int) -> AsyncIterator[None]:
    routes = [web.get("/v1/models", server.models), web.post("/v1/completions", server.complete)]
    (app := web.Application()).add_routes(routes)
    await (runner := web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)).setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", port).start()
        yield
    finally:
        await runner.cleanup()


async def _serve(options: argparse.Namespace) -> None:
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size = options.cache_gb
    scheduler.max_num_batched_tokens = options.batch
    scheduler.enable_prefix_caching = True
    properties = {"INFERENCE_NUM_THREADS": options.threads}
    properties |= dict(pair.split("=", 1) for pair in options.properties)
    pipeline = openvino_genai.ContinuousBatchingPipeline(
        options.model, scheduler, "CPU", properties
    )
    async with _listening(server := _Server(pipeline), options.port):
        await server.run_steps()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("threads", type=int)
    parser.add_argument("model", help="a folder from `optimum-cli export openvino`")
    parser.add_argument("properties", nargs="*", metavar="NAME=VALUE", help="for the CPU plugin")
    parser.add_argument("--batch", type=int, default=512, help="the most tokens in a step")
    parser.add_argument("--cache-gb", type=int, default=2)
    asyncio.run(_serve(parser.parse_intermixed_args()))
