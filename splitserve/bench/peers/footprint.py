"""A worker's memory once its cache is full, and what a stack uses while it waits."""

import asyncio
import sys

import psutil

from splitserve.bench.peers import contenders
from splitserve.bench.peers.hardware import Model
from splitserve.bench.peers.race import Row, Track, Turn
from splitserve.bench.peers.settings import PeersSettings
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.scheduler.sizing import cache_layouts
from splitserve.common.spec.registry import read_spec

_IDLE_SECONDS = 5
_MIB = 2**20
_IDLE_TORCH = "import psutil, torch; print(psutil.Process().memory_info().rss)"


async def memory(track: Track, settings: PeersSettings, model: Model) -> Row:
    """The cache holds a long prompt for each stream, and gets more than that."""
    stack = contenders.stack_settings(settings)
    spec = read_spec(Checkpoint.locate(settings.model, settings.revision).read_json("config.json"))
    [layout] = cache_layouts(stack, spec)
    block = sum(group.block_bytes for group in layout if group.retention.paged)
    cache = block * settings.streams * settings.long_prompt_tokens // stack.block_size

    async def fill(turn: Turn) -> int:
        length, streams = settings.long_prompt_tokens, settings.streams
        await turn.send(
            requests=streams + 2, streams=streams, prompt_tokens=length, output_tokens=8
        )
        return max(child.memory_info().rss for child in psutil.Process().children())

    async with track.running([ours := contenders.aggregated(settings, kv_cache_gb=cache / 2**30)]):
        used = (await track.round([ours], fill))[ours]
    idle = await asyncio.create_subprocess_exec(
        sys.executable, "-c", _IDLE_TORCH, stdout=asyncio.subprocess.PIPE
    )
    used -= int((await idle.communicate())[0])
    needed = model.weight_bytes + cache
    return Row(
        "A worker's memory above an idle `import torch`, MiB",
        f"{used / _MIB:.0f}",
        "its weights and cache",
        f"{model.weight_bytes / _MIB:.0f} + {cache / _MIB:.0f}",
        f"{used / needed - 1:+.1%}",
    )


async def idling(track: Track, settings: PeersSettings) -> Row:
    def used() -> float:
        processes = [psutil.Process(), *psutil.Process().children()]
        return sum(times.user + times.system for times in map(psutil.Process.cpu_times, processes))

    async with track.running([contenders.disaggregated(settings)]):
        before = used()
        await asyncio.sleep(_IDLE_SECONDS)
        return Row("An idle 1 + 1, of one core", f"{(used() - before) / _IDLE_SECONDS:.1%}")
