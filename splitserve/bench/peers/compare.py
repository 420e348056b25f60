"""Runs the workloads that were asked for, each with the servers that it needs."""

import asyncio
import logging
import statistics
from collections.abc import AsyncIterator

from splitserve.bench.model_size import ModelSize
from splitserve.bench.peers import contenders, footprint, speed
from splitserve.bench.peers.goodput import goodput
from splitserve.bench.peers.hardware import Hardware
from splitserve.bench.peers.race import COLUMNS, Row, Track
from splitserve.bench.peers.settings import PeersSettings
from splitserve.bench.peers.stalls import stalls
from splitserve.common.base.errors import StartupError
from splitserve.common.base.extras import require_extra
from splitserve.common.base.resources import available_cores
from splitserve.figures import table

logger = logging.getLogger(__name__)

_UNCACHED = {"single", "batch", "prompt"}  # the speeds that need no prefix cache


async def compare(settings: PeersSettings) -> None:
    model = await asyncio.to_thread(ModelSize.of, contenders.stack_settings(settings))
    _check(settings, model)
    hardware = await asyncio.to_thread(Hardware.measure)
    machine = f"{available_cores()} cores, {hardware}"
    logger.info("The machine has %s", machine)
    rows = []
    try:
        async for row in _rows(settings, model, hardware):
            logger.info("%s", " | ".join(row))
            rows.append(row)
    finally:  # a long run that fails still shows what it has
        how = f" with --quantize {settings.quantize}" * (settings.quantize != "none")
        print(f"\n{settings.model}{how} on {machine}. Medians, and ranges over the rounds.\n")
        print(table(COLUMNS, rows))


def _check(settings: PeersSettings, model: ModelSize) -> None:
    if _races_transformers(settings, model):
        require_extra("bench", "this benchmark", "transformers")
    if settings.plot_dir:
        require_extra("bench", "--plot-dir", "matplotlib")
        if not settings.plot_dir.is_dir():
            raise StartupError(f"--plot-dir must be a folder that exists, not {settings.plot_dir}.")
    if settings.against and not (settings.against / "splitserve/__main__.py").is_file():
        raise StartupError(f"--against {settings.against} is not a checkout of splitserve.")
    length, context = settings.context_tokens + settings.output_tokens, model.spec.context
    if "context" in settings.workloads and length > context:
        raise StartupError(
            f"--context-tokens and --output-tokens come to {length}, and the model's context is "
            f"{context}. Lower one."
        )


def _races_transformers(settings: PeersSettings, model: ModelSize) -> bool:
    """Only at the same weights, and it would widen quantised ones."""
    plain = settings.quantize == "none" and not model.spec.weight_format.name
    return plain and not settings.no_transformers and not _UNCACHED.isdisjoint(settings.workloads)


async def _rows(
    settings: PeersSettings, model: ModelSize, hardware: Hardware
) -> AsyncIterator[Row]:
    track, wanted = Track(model.spec.vocab_size), set(settings.workloads)
    single = settings.model_copy(update={"streams": 1})
    lengths = settings.prompt_tokens, settings.output_tokens
    largest = (max(settings.batches),)  # which is best where only throughput counts

    if wanted & {*_UNCACHED, "context"}:
        caching = [contenders.aggregated(settings), *contenders.peers(settings.peer, largest)]
        field = caching + [contenders.transformers(settings)] * _races_transformers(settings, model)
        async with track.running(field):
            for name, load in ("single", single), ("batch", settings):
                if name in wanted:
                    least = hardware.least_seconds(model, load.streams, *lengths)
                    yield await speed.throughput(track, field, load, least)
            if "prompt" in wanted:
                least = hardware.least_seconds(model, 1, settings.long_prompt_tokens, 1)
                yield await speed.first_token(track, field, settings, least)
            if "context" in wanted:
                least = hardware.least_decode_seconds(
                    model, 1, settings.context_tokens, settings.output_tokens
                )
                yield await speed.long_context(track, caching, settings, least)

    if wanted & {"stalls", "goodput"}:
        # Not transformers, whose `generate` takes no request until its batch has ended.
        split, peers = (
            contenders.disaggregated(settings, statistics.median_low(settings.batches)),
            contenders.peers(settings.peer, settings.batches),
        )
        batches = settings.batches if "goodput" in wanted or settings.plot_dir else ()
        others = [*(contenders.aggregated(settings, batch) for batch in batches), *peers]
        async with track.running([split, *others]):
            if "stalls" in wanted:
                for row in await stalls(track, split, others, settings):
                    yield row
            if "goodput" in wanted and peers:
                yield await goodput(track, [split, *others], settings)

    if "handoff" in wanted:
        yield await speed.handoff(track, settings)

    if "int8" in wanted and settings.int8_peer:
        int8 = {"quantize": "int8", "peer": settings.int8_peer, "workloads": ("single",)}
        narrow = settings.model_copy(update=int8)
        size = await asyncio.to_thread(ModelSize.of, contenders.stack_settings(narrow))
        async for row in _rows(narrow, size, hardware):
            yield row._replace(workload=f"int8 weights, {row.workload}")

    if "start" in wanted:
        yield await speed.start(track, settings)

    if "tp" in wanted:
        for row in await speed.tensor_parallel(track, settings):
            yield row

    if "memory" in wanted:
        for row in await footprint.memory(track, settings, model):
            yield row

    if "idle" in wanted:
        yield await footprint.idling(track, settings)
