"""`splitserve bench disk`: a long prompt from the disk cache, and what writing it costs.

The cost is that of a fixed load, with and without the cache: some streams run while the prompt is
computed and then written.
"""

import logging
import statistics
import tempfile
from contextlib import AsyncExitStack
from typing import Any

from splitserve.bench.settings import DiskSettings
from splitserve.common.base.errors import FatalError
from splitserve.figures import spread, table
from splitserve.load.serve import run_load
from splitserve.load.settings import ServeSettings
from splitserve.load.traces import Arrival
from splitserve.supervisor.settings import StackSettings
from splitserve.supervisor.stack import running_stack

logger = logging.getLogger(__name__)

_STREAMS = [Arrival(0, 16, 256)] * 4
_WARM_UP = [Arrival(0, 64, 2)]


async def measure_disk(settings: DiskSettings) -> None:
    async def start(**flags: Any) -> str:
        given = settings.model_dump(include={"model", "revision"}) | flags
        running = running_stack(StackSettings(**given, prefill=0, http_port=0, grpc_port=0))
        url = str((await stacks.enter_async_context(running)).endpoints.http)
        await _run(url, _WARM_UP, -1)
        return url

    prompt, rounds = [Arrival(0, settings.prompt_tokens, 1)], range(settings.rounds)
    with tempfile.TemporaryDirectory() as folder:
        async with AsyncExitStack() as stacks:
            urls = [await start(), await start(disk_cache=folder)]
            loads = [[await _run(url, prompt + _STREAMS, n) for url in urls] for n in rounds]
            computed = [await _run(urls[0], prompt, len(rounds) + n) for n in rounds]
        async with AsyncExitStack() as stacks:
            url = await start(disk_cache=folder, pp=2, block_size=32)
            read = [await _run(url, prompt, n) for n in rounds]
    speed_up = statistics.median(computed) / statistics.median(read)
    rows = [
        ["First token, computed", spread(computed, ".2f")],
        ["From the disk, after a restart at PP 2", f"{spread(read, '.2f')}, {speed_up:.1f}x"],
        ["The prompt and 4 streams, without the cache", spread([a for a, _ in loads], ".2f")],
        ["With it", spread([with_it / without - 1 for without, with_it in loads], "+.1%")],
    ]
    print(f"\n{settings.model}: median (range) of {settings.rounds} rounds.\n")
    print(table([f"{settings.prompt_tokens} tokens", "Seconds"], rows))


async def _run(url: str, arrivals: list[Arrival], seed: int) -> float:
    load = ServeSettings(url=url, vocab_size=256, seed=seed, streams=len(arrivals))
    observations, seconds = await run_load(load, arrivals, progress=False)
    if errors := [seen.error for seen in observations if seen.error]:
        raise FatalError(f"a request failed: {errors[0]}")
    logger.info("%d requests took %.2f s", len(arrivals), seconds)
    return seconds
