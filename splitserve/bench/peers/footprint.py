"""A worker's peak memory, and what a stack uses while it waits."""

import asyncio
import re
import sys
from pathlib import Path

import psutil

from splitserve.bench.model_size import ModelSize
from splitserve.bench.peers import contenders
from splitserve.bench.peers.race import Row, Track, Turn
from splitserve.bench.peers.settings import PeersSettings
from splitserve.common.cache.layout import blocks_for

_OUTPUT_TOKENS = 8
_IDLE_SECONDS = 5
_MIB = 2**20
_KNOWS_PEAKS = sys.platform == "linux"
_IDLE_TORCH = "import psutil, torch; print(psutil.Process().memory_info().rss)"


async def memory(track: Track, settings: PeersSettings, model: ModelSize) -> list[Row]:
    """The cache holds a long prompt for each stream, and they fill it."""
    length, streams = settings.long_prompt_tokens, settings.streams
    block_size = contenders.stack_settings(settings).block_size
    blocks = streams * blocks_for(length + _OUTPUT_TOKENS, block_size)
    cache = blocks * block_size * model.token_bytes

    async def fill(turn: Turn) -> None:
        shape = {"prompt_tokens": length, "output_tokens": _OUTPUT_TOKENS}
        await turn.send(None, requests=streams, streams=streams, **shape)

    async with track.running([ours := contenders.aggregated(settings, kv_cache_gb=cache / 2**30)]):
        worker = max(psutil.Process().children(recursive=True), key=_peak_bytes)
        loading = _peak_bytes(worker)
        await track.round([ours], fill)
        serving = _peak_bytes(worker)
    torch = await asyncio.create_subprocess_exec(
        sys.executable, "-c", _IDLE_TORCH, stdout=asyncio.subprocess.PIPE
    )
    idle = int((await torch.communicate())[0])

    what = "peak memory" if _KNOWS_PEAKS else "memory"

    def row(when: str, peak: int, **parts: float) -> Row:
        return Row(
            f"A worker's {what} {when}, above an idle `import torch`, MiB",
            f"{(peak - idle) / _MIB:.0f}",
            f"its {' and '.join(parts)}",
            " + ".join(f"{part / _MIB:.0f}" for part in parts.values()),
            f"{(peak - idle - sum(parts.values())) / _MIB:+.0f} MiB",
        )

    return [
        row("until it is ready", loading, weights=model.weight_bytes),
        row("with its cache full", serving, weights=model.weight_bytes, cache=cache),
    ]


def _peak_bytes(process: psutil.Process) -> int:
    """The most that it has had resident, or where the system keeps no track, what it has now."""
    if not _KNOWS_PEAKS:
        return process.memory_info().rss
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * sum(map(int, re.findall(r"VmHWM:\s*(\d+)", status)))


async def idling(track: Track, settings: PeersSettings) -> Row:
    def used() -> float:
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(times.user + times.system for times in map(psutil.Process.cpu_times, processes))

    async with track.running([contenders.disaggregated(settings)]):
        before = used()
        await asyncio.sleep(_IDLE_SECONDS)
        return Row("An idle 1 + 1, of one core", f"{(used() - before) / _IDLE_SECONDS:.1%}")
