"""`splitserve bench updates`: for how long no token flows while a fleet switches its weights."""

import asyncio
import itertools
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import aiohttp
import safetensors.torch

from splitserve.bench.peers import contenders
from splitserve.bench.peers.race import Track, Turn
from splitserve.bench.peers.settings import UpdatesSettings
from splitserve.common.base.errors import FatalError, StartupError
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.spec.registry import read_spec
from splitserve.figures import spread, table

_REQUESTS_PER_STREAM = 3
_LEAD_SECONDS = 2  # of load before an update
_COLUMNS = ["Mode", "Longest silence, ms", "Of reading the files", "The whole update, ms"]


async def measure_updates(settings: UpdatesSettings) -> None:
    checkpoint = await asyncio.to_thread(Checkpoint.locate, settings.model, settings.revision)
    track = Track(read_spec(checkpoint.read_json("config.json")).vocab_size)
    results: dict[str, list[tuple[float, float, float]]] = {"none": [], "wait": [], "keep": []}
    with tempfile.TemporaryDirectory() as temporary:
        folder, serials = Path(temporary), itertools.count(1)
        async with track.running([fleet := contenders.disaggregated(settings)]):
            for _, (mode, rounds) in itertools.product(range(settings.rounds), results.items()):
                own = folder / str(serial := next(serials))
                reading = await asyncio.to_thread(_save_changed, checkpoint, own, serial)
                measured = await track.round([fleet], partial(_round, settings, own, mode))
                silence, whole = measured[fleet]
                rounds.append((1000 * silence, silence / reading, 1000 * whole))
                shutil.rmtree(own)
    rows = [
        [mode, *map(spread, zip(*rounds, strict=True), (".0f", ".2f", ".0f"))]
        for mode, rounds in results.items()
    ]
    print(f"\n{table(_COLUMNS, rows)}")


async def _round(
    settings: UpdatesSettings, folder: Path, mode: str, turn: Turn
) -> tuple[float, float]:
    """The longest time without a token on any stream, and how long the update took."""

    async def update() -> float:
        await asyncio.sleep(_LEAD_SECONDS)
        began, body = time.perf_counter(), {"weight_dir": str(folder), "mode": mode}
        if mode != "none":
            async with aiohttp.request("POST", f"{turn.url}/update_weights", json=body) as reply:
                if not reply.ok:
                    raise FatalError(f"the update failed: {await reply.text()}")
        return time.perf_counter() - began

    shape = settings.model_dump(include={"streams", "prompt_tokens", "output_tokens"})
    load = turn.send(requests=_REQUESTS_PER_STREAM * settings.streams, **shape)
    (observations, _), seconds = await asyncio.gather(load, update())
    times = sorted(moment for seen in observations for moment in seen.times)
    return max(
        (later - earlier for earlier, later in itertools.pairwise(times)), default=0
    ), seconds


def _save_changed(checkpoint: Checkpoint, folder: Path, serial: int) -> float:
    """Returns the seconds to read its files into memory, now that the system has them cached."""
    folder.mkdir()
    for file in checkpoint.folder.glob("*.json"):
        shutil.copy(file, folder)
    for path in checkpoint.weight_files():
        if not isinstance(path, Path):
            raise StartupError("this benchmark needs safetensors files, in a folder or on the hub.")
        tensors = safetensors.torch.load_file(path)
        for vector in (tensor for tensor in tensors.values() if tensor.ndim == 1):
            vector[0] += serial / 16
        safetensors.torch.save_file(tensors, folder / path.name)
    began = time.perf_counter()
    for file in folder.glob("*.safetensors"):
        file.read_bytes()
    return time.perf_counter() - began
