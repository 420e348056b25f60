"""Runs the workloads that were asked for, each with the servers that it needs."""

import asyncio
import logging
import statistics
from collections.abc import AsyncIterator

from splitserve.bench.peers import contenders, footprint, speed
from splitserve.bench.peers.goodput import goodput
from splitserve.bench.peers.hardware import Hardware, Model
from splitserve.bench.peers.race import COLUMNS, Row, Track
from splitserve.bench.peers.settings import PeersSettings
from splitserve.bench.peers.stalls import stalls
from splitserve.common.base.errors import StartupError
from splitserve.common.base.extras import require_extra
from splitserve.common.base.resources import available_cores
from splitserve.figures import table

logger = logging.getLogger(__name__)


async def compare(settings: PeersSettings) -> None:
    require_extra("bench", "this benchmark", "transformers")
    if settings.plot_dir:
        require_extra("bench", "--plot-dir", "matplotlib")
        if not settings.plot_dir.is_dir():
            raise StartupError(f"--plot-dir must be a folder that exists, not {settings.plot_dir}.")
    model = await asyncio.to_thread(Model.read, settings)
    hardware = await asyncio.to_thread(Hardware.measure)
    machine = (
        f"{available_cores()} cores, {hardware.bytes_per_second / 1e9:.1f} GB/s and "
        f"{hardware.flops / 1e9:.0f} GFLOP/s"
    )
    logger.info("The machine has %s", machine)
    rows = []
    try:
        async for row in _rows(settings, model, hardware):
            logger.info("%s", " | ".join(row))
            rows.append(row)
    finally:  # a long run that fails still shows what it has
        print(f"\n{settings.model} on {machine}. Medians, and ranges over the rounds.\n")
        print(table(COLUMNS, rows))


async def _rows(settings: PeersSettings, model: Model, hardware: Hardware) -> AsyncIterator[Row]:
    track, wanted = Track(model.vocab_size), set(settings.workloads)
    single = settings.model_copy(update={"streams": 1})
    lengths = settings.prompt_tokens, settings.output_tokens
    largest = (max(settings.batches),)  # which is best where only throughput counts

    if wanted & {"single", "batch", "prompt"}:
        field = [contenders.aggregated(settings), *contenders.peers(settings.peer, largest)]
        async with track.running(field := [*field, contenders.transformers(settings)]):
            for name, load in ("single", single), ("batch", settings):
                if name in wanted:
                    least = hardware.least_seconds(model, load.streams, *lengths)
                    yield await speed.throughput(track, field, load, least)
            if "prompt" in wanted:
                least = hardware.least_seconds(model, 1, settings.long_prompt_tokens, 1)
                yield await speed.first_token(track, field, settings, least)

    if wanted & {"stalls", "goodput"}:
        # Not transformers, whose `generate` takes no request until its batch has ended.
        split, peers = (
            contenders.disaggregated(settings, statistics.median_low(settings.batches)),
            contenders.peers(settings.peer, settings.batches),
        )
        others = [*(contenders.aggregated(settings, batch) for batch in settings.batches), *peers]
        async with track.running([split, *others]):
            if "stalls" in wanted:
                for row in await stalls(track, split, others, settings):
                    yield row
            if "goodput" in wanted and peers:
                yield await goodput(track, [split, *others], settings)

    if "handoff" in wanted:
        yield await speed.handoff(track, settings)

    if "int8" in wanted and settings.int8_peer:
        ours = contenders.aggregated(settings, quantize="int8")
        async with track.running(field := [ours, *contenders.peers(settings.int8_peer, largest)]):
            least = hardware.least_seconds(model, 1, *lengths, int8=True)
            row = await speed.throughput(track, field, single, least)
            yield row._replace(workload=f"int8 weights, {row.workload}")

    if "memory" in wanted:
        yield await footprint.memory(track, settings, model)
        yield await footprint.idling(track, settings)
