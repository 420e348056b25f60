"""`splitserve bench faults`: the longest wait that a client sees when a service fails or leaves.

There is a stream on each of two decode workers, so one of them is hit whichever worker fails.
"""

import asyncio
import itertools
import logging
import os
import random
import secrets
import signal
import time
from dataclasses import dataclass, field
from typing import Any

import psutil

from splitserve.bench.settings import FaultsSettings
from splitserve.client.remote import AsyncClient
from splitserve.common.base.errors import FatalError
from splitserve.common.base.tasks import task_group
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.config.settings import Role
from splitserve.figures import spread, table
from splitserve.http_stream import OpenAiClient
from splitserve.supervisor.child import spawn
from splitserve.supervisor.plan import plan_router
from splitserve.supervisor.settings import StackSettings
from splitserve.supervisor.stack import Stack, running_stack

logger = logging.getLogger(__name__)

_FAULTS: list[tuple[Role, signal.Signals | None]] = [
    ("decode", None),
    ("decode", signal.SIGTERM),
    ("decode", signal.SIGKILL),
    ("decode", signal.SIGSTOP),
    ("prefill", signal.SIGKILL),
    ("prefill", signal.SIGSTOP),
]
_SECONDS_TO_RECOVER = 600
_COLUMNS = ["Fault", "First token, s", "Longest gap, s", "Tokens computed again"]


@dataclass(slots=True)
class _Stream:
    tokens: list[int] = field(default_factory=list)
    waits: list[float] = field(default_factory=list)
    route: dict[str, Any] = field(default_factory=dict)
    under_way: asyncio.Event = field(default_factory=asyncio.Event)


async def measure_pauses(settings: FaultsSettings) -> None:
    stack_settings = StackSettings(
        **settings.model_dump(include={"model", "revision", "peer_timeout"}),
        decode=2,
        disagg="always",
        router_policy="round-robin",
        deterministic=True,
        http_port=0,
        grpc_port=0,
    )
    async with (
        running_stack(stack_settings) as stack,
        OpenAiClient(str(stack.endpoints.http)) as server,
    ):
        rows = await _measure(settings, server)
        await _when_all_are_ready(server)
        lost = [await _lose_router(settings, stack_settings, stack) for _ in range(settings.rounds)]
        first, gaps, again = zip(*lost, strict=True)
        rows.append(
            ["SIGKILL to a router", spread(first, ".2f"), spread(gaps, ".2f"), spread(again, ".0f")]
        )
    print(f"\n{settings.model}: median (range) of {settings.rounds} rounds.\n")
    print(table(_COLUMNS, rows))


async def _measure(settings: FaultsSettings, server: OpenAiClient) -> list[list[str]]:
    rows, calm = [], (await _suffer(settings, server, "decode", None))[0].tokens
    for role, number in _FAULTS:
        name, rounds = f"{number.name} to {role}" if number else "None", []
        for _ in range(settings.rounds):
            logger.info("Fault: %s", name)
            rounds.append(streams := await _suffer(settings, server, role, number))
            if any(stream.tokens != calm for stream in streams):
                raise FatalError(f"{name} changed the output.")
            moved = any(s.route["failovers"] or s.route["migrations"] for s in streams)
            if number and role == "decode" and not moved:
                raise FatalError(f"the replies ended before {name} did. Raise --output-tokens.")
        first = [max(stream.waits[0] for stream in streams) for streams in rounds]
        gaps = [max(max(stream.waits[1:]) for stream in streams) for streams in rounds]
        again = [sum(stream.route["recomputed_tokens"] for stream in streams) for streams in rounds]
        rows.append([name, spread(first, ".2f"), spread(gaps, ".2f"), spread(again, ".0f")])
    return rows


async def _suffer(
    settings: FaultsSettings, server: OpenAiClient, role: Role, number: signal.Signals | None
) -> list[_Stream]:
    workers = await _when_all_are_ready(server)
    pid = next(worker for worker in workers if worker["role"] == role)["pids"][0]
    streams = [_Stream(), _Stream()]
    try:
        async with task_group() as clients:
            for stream in streams:
                clients.create_task(_read(settings, server, stream))
            for stream in streams if role == "decode" else ():
                await stream.under_way.wait()
            if number:
                os.kill(pid, number)
    finally:
        if number == signal.SIGSTOP:
            os.kill(pid, signal.SIGCONT)
    return streams


async def _lose_router(
    settings: FaultsSettings, stack_settings: StackSettings, stack: Stack
) -> tuple[float, float, int]:
    """Late in the reply, when a router that generated it again would be slowest."""
    folder = str(Checkpoint.locate(settings.model, settings.revision).folder)
    async with spawn(
        "router", plan_router(stack_settings, folder, stack.worker_addresses)
    ) as doomed:
        both = f"ipv4:{(await doomed.ready()).grpc},{stack.endpoints.grpc}"
        async with AsyncClient(both) as client:
            prompt = random.choices(range(3, 256), k=settings.prompt_tokens)
            stream = client.stream(prompt, max_tokens=settings.output_tokens, ignore_eos=True)
            times, tokens = [time.perf_counter()], 0
            async for delta in stream:
                times.append(time.perf_counter())
                if (
                    tokens
                    < 3 * settings.output_tokens // 4
                    <= (tokens := tokens + len(delta.token_ids))
                ):
                    doomed.send_signal(signal.SIGKILL)
            route = (await stream.result()).route
    first, *gaps = (after - before for before, after in itertools.pairwise(times))
    return first, max(gaps), route.recomputed_tokens if route else 0


async def _read(settings: FaultsSettings, server: OpenAiClient, stream: _Stream) -> None:
    body = {
        "prompt": random.Random(0).choices(range(3, 256), k=settings.prompt_tokens),
        "max_tokens": settings.output_tokens,
        "seed": 0,
        "ignore_eos": True,
        "return_token_ids": True,
        "cache_salt": secrets.token_hex(8),
    }
    last = time.perf_counter()
    async for chunk in server.stream("completions", body):
        stream.waits.append((now := time.perf_counter()) - last)
        stream.tokens += [t for choice in chunk.choices or () for t in choice.token_ids or ()]
        stream.route, last = chunk.splitserve, now
        if len(stream.tokens) >= settings.output_tokens // 8:
            stream.under_way.set()


async def _when_all_are_ready(server: OpenAiClient) -> list[dict[str, Any]]:
    for _ in range(10 * _SECONDS_TO_RECOVER):
        workers: list[dict[str, Any]] = await server.get("workers")
        ready = (w["state"] == "ready" and not w["problem"] for w in workers)
        if all(ready) and all(psutil.pid_exists(w["pids"][0]) for w in workers):
            return workers
        await asyncio.sleep(0.1)
    raise FatalError(f"a worker was not back after {_SECONDS_TO_RECOVER} s.")
