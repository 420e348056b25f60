"""`splitserve bench fairness`: how long a short request waits behind large ones, and their loss."""

import asyncio
import logging
import random
import time
from typing import NamedTuple

from splitserve.bench.settings import FairnessSettings
from splitserve.common.base.errors import FatalError
from splitserve.common.base.tasks import task_group
from splitserve.common.scheduler.batch_limits import CPU_LIMITS
from splitserve.figures import spread, table
from splitserve.http_stream import OpenAiClient
from splitserve.supervisor.settings import StackSettings
from splitserve.supervisor.stack import running_stack

logger = logging.getLogger(__name__)

_SHORT_PROMPT, _SHORT_REPLY = 12, 16
_COLUMNS = ["Load", "First token, s", "In steps", "The load alone, s", "With them"]


class _Load(NamedTuple):
    name: str
    requests: int
    prompt_tokens: int
    max_tokens: int
    n: int = 1


class _Run(NamedTuple):
    seconds: float
    wait: float = 0
    steps: int = 0


async def measure_waits(settings: FairnessSettings) -> None:
    places, prompts, length = CPU_LIMITS.requests, settings.prompts, settings.prompt_tokens
    given = settings.model_dump(include={"model", "revision", "prefill"})
    stack_settings = StackSettings(**given, max_running=places, http_port=0, grpc_port=0)
    loads = [
        _Load(f"One request with n = {places}", 1, _SHORT_PROMPT, settings.output_tokens, places),
        _Load(f"{prompts} prompts of {length} tokens", prompts, length, 1),
    ]
    async with (
        running_stack(stack_settings) as stack,
        OpenAiClient(str(stack.endpoints.http)) as server,
    ):
        rows = [await _measure(server, load, settings.rounds) for load in loads]
    print(f"\n{settings.model}: median (range) of {settings.rounds} rounds.\n")
    print(table(_COLUMNS, rows))


async def _measure(server: OpenAiClient, load: _Load, rounds: int) -> list[str]:
    alone, shared = [], []
    for _ in range(rounds):
        logger.info("Load: %s", load.name)
        alone.append(seconds := (await _run(server, load)).seconds)
        shared.append(await _run(server, load, short_after=seconds / 8))
    return [
        load.name,
        spread([run.wait for run in shared], ".2f"),
        spread([run.steps for run in shared], ".0f"),
        spread(alone, ".1f"),
        spread([run.seconds / own - 1 for run, own in zip(shared, alone, strict=True)], "+.1%"),
    ]


async def _run(server: OpenAiClient, load: _Load, short_after: float | None = None) -> _Run:
    """The first short request has one token, so that only the steps before that are counted."""
    started, wait, steps = time.perf_counter(), 0.0, 0
    async with task_group() as clients:
        request = server, load.prompt_tokens, load.max_tokens, load.n
        replies = [clients.create_task(_complete(*request)) for _ in range(load.requests)]
        if short_after is not None:
            await asyncio.sleep(short_after)
            before, sent = await _steps(server), time.perf_counter()
            if all(reply.done() for reply in replies):
                raise FatalError(f"'{load.name}' ended before the short request came. Raise it.")
            wait = await _complete(server, _SHORT_PROMPT, 1) - sent
            steps = max(now - then for now, then in zip(await _steps(server), before, strict=True))
            await _complete(server, _SHORT_PROMPT, _SHORT_REPLY)
    return _Run(max(reply.result() for reply in replies) - started, wait, steps)


async def _complete(server: OpenAiClient, prompt_tokens: int, max_tokens: int, n: int = 1) -> float:
    """Returns when it ended."""
    prompt = random.choices(range(3, 256), k=prompt_tokens)
    body = {"prompt": prompt, "max_tokens": max_tokens, "n": n, "ignore_eos": True}
    async for _ in server.stream("completions", body):
        pass
    return time.perf_counter()


async def _steps(server: OpenAiClient) -> list[int]:
    return [worker["steps"] for worker in await server.get("workers")]
