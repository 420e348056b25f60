"""`splitserve bench adapters`: what LoRA adapters cost in speed and in memory.

The adapters have random factors for every projection of a dense model.
"""

import asyncio
import json
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import safetensors.torch
import torch

from splitserve.bench.peers import contenders
from splitserve.bench.peers.contenders import Contender
from splitserve.bench.peers.race import COLUMNS, Row, Track, Turn
from splitserve.bench.peers.settings import AdaptersSettings
from splitserve.bench.peers.speed import throughput_row
from splitserve.common.base.errors import StartupError
from splitserve.common.checkpoint.adapter import ADAPTER_WEIGHTS
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.checkpoint.refusals import ADAPTER_CONFIG
from splitserve.common.checkpoint.tensor_files import open_files
from splitserve.common.spec.registry import read_spec
from splitserve.figures import table
from splitserve.load.traces import Arrival

_PEER_BATCH = 2048  # for {batch}
_FACTOR_SIZE = 0.01


async def measure_adapters(settings: AdaptersSettings) -> None:
    if settings.folder and not settings.folder.is_dir():
        raise StartupError(f"--folder must be a folder that exists, not {settings.folder}.")
    checkpoint = await asyncio.to_thread(Checkpoint.locate, settings.model, settings.revision)
    with tempfile.TemporaryDirectory() as temporary:
        folder = (settings.folder or Path(temporary)).resolve()
        await asyncio.to_thread(_save_adapters, settings, checkpoint, folder)
        if not settings.save_only:
            track = Track(read_spec(checkpoint.read_json("config.json")).vocab_size)
            print(
                f"\n{table(COLUMNS[:-1], [r[:-1] for r in await _race(settings, track, folder)])}"
            )


async def _race(settings: AdaptersSettings, track: Track, folder: Path) -> list[Row]:
    named = [f"{number}={folder / str(number)}" for number in range(settings.registered)]
    slots = {"max_loras": settings.adapters, "max_lora_rank": settings.rank}
    ours = contenders.aggregated(settings, lora=named, **slots)
    without = replace(
        contenders.aggregated(settings, max_loras=0), engine="no slots", is_ours=False
    )
    peers = contenders.peers(settings.peer, (_PEER_BATCH,))

    def choosing(number: int, turn: Turn) -> dict[str, Any]:
        """A peer is asked as llama.cpp's server is."""
        own = number % settings.adapters
        return (
            {"model": str(own)} if turn.contender is ours else {"lora": [{"id": own, "scale": 1}]}
        )

    async with track.running([ours]):
        memory = await _memory(settings, track, ours)
        async with track.running([without, *peers]):
            adapted, plain = [], []
            for _ in range(settings.rounds):
                adapted.append(
                    await track.round([ours, *peers], partial(_time, settings, choosing))
                )
                plain.append(
                    await track.round([without, ours], partial(_time, settings, lambda *_: {}))
                )

    def row(name: str, own: list[dict[Contender, float]], other: Contender) -> Row:
        theirs = adapted if other in peers else plain
        times = {ours: [one[ours] for one in own], other: [one[other] for one in theirs]}
        result = throughput_row(settings, times)
        return result._replace(workload=f"{name}: {result.workload}")

    rows = [row(f"{settings.adapters} adapters", adapted, other) for other in (without, *peers)]
    return [*rows, row("No adapter", plain, without), memory]


async def _time(
    settings: AdaptersSettings, fields: Callable[[int, Turn], dict[str, Any]], turn: Turn
) -> float:
    one = Arrival(0, settings.prompt_tokens, settings.output_tokens)
    arrivals = [replace(one, fields=fields(n, turn)) for n in range(settings.streams)]
    observations, _ = await turn.send(arrivals, streams=settings.streams)
    return max(seen.times[-1] for seen in observations)


async def _memory(settings: AdaptersSettings, track: Track, ours: Contender) -> Row:
    """The adapters that race come last, so that they are resident."""

    async def after(numbers: range) -> int:
        arrivals = [Arrival(0, 1, 1, fields={"model": str(number)}) for number in numbers]
        await track.round([ours], lambda turn: turn.send(arrivals))
        return max(child.memory_info().rss for child in psutil.Process().children(recursive=True))

    few = await after(range(settings.adapters))
    every = await after(range(settings.registered)[::-1])
    name = f"A worker's memory after {settings.registered} adapters, MiB"
    figures = f"{every >> 20}", f"after {settings.adapters}", f"{few >> 20}"
    return Row(name, *figures, f"{every / few - 1:+.1%}")


def _save_adapters(settings: AdaptersSettings, checkpoint: Checkpoint, folder: Path) -> None:
    """Beyond those that race, they share a file of factors, and differ in their alpha."""
    entries = {
        n: e for file in open_files(checkpoint.weight_files()) for n, e in file.entries.items()
    }
    shapes = {
        n.removesuffix(".weight"): e.shape for n, e in entries.items() if n.endswith("_proj.weight")
    }
    config = {"peft_type": "LORA", "r": settings.rank, "base_model_name_or_path": settings.model}
    for number in range(settings.registered):
        (own := folder / str(number)).mkdir(exist_ok=True)
        alpha = settings.rank + number // settings.adapters
        (own / ADAPTER_CONFIG).write_text(json.dumps(config | {"lora_alpha": alpha}))
        (weights := own / ADAPTER_WEIGHTS).unlink(missing_ok=True)
        if number >= settings.adapters:
            weights.symlink_to(folder / str(number % settings.adapters) / ADAPTER_WEIGHTS)
            continue
        torch.manual_seed(number)
        factors = {
            f"base_model.model.{module}.lora_{kind}.weight": _FACTOR_SIZE
            * torch.randn(shape).bfloat16()
            for module, (outputs, inputs) in shapes.items()
            for kind, shape in {"A": (settings.rank, inputs), "B": (outputs, settings.rank)}.items()
        }
        safetensors.torch.save_file(factors, weights)
