"""What long prompts do to the streams that are already running."""

import asyncio
import logging
import statistics
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from splitserve.bench.peers.contenders import Contender
from splitserve.bench.peers.race import Row, Track, Turn
from splitserve.bench.peers.settings import PeersSettings
from splitserve.common.tasks import alongside
from splitserve.load.endpoints import Ask, connected
from splitserve.load.traces import Arrival
from splitserve.load.workload import prompt_of

logger = logging.getLogger(__name__)

_STREAMS = 4
_PROMPTS = 2  # in each round, one after the other
_MOST_ROUNDS = 3


class Stall(NamedTuple):
    """In milliseconds. The gaps are the 99th percentile of the streams'."""

    quiet_gap: float
    busy_gap: float
    first_token: float  # of the long prompts


async def stalls(
    track: Track, split: Contender, others: list[Contender], settings: PeersSettings
) -> list[Row]:
    """They are all running."""
    length = settings.long_prompt_tokens * 3 // 2
    results: dict[Contender, list[Stall]] = {one: [] for one in (split, *others)}
    for _ in range(min(settings.rounds, _MOST_ROUNDS)):
        for one, stall in (await track.round(results, partial(_measure, settings, length))).items():
            logger.info("%s: gaps of %.1f ms, then %.1f; first tokens in %.0f", one.name, *stall)
            results[one].append(stall)
    if settings.plot_dir:
        _plot(settings.plot_dir / "stalls.svg", results, length)
    name = f"p99 gap of {_STREAMS} streams while {length} come in, 1 + 1, ms"
    busy = {one: [stall.busy_gap for stall in own] for one, own in results.items()}
    quiet = [stall.quiet_gap for stall in results[split]]
    rows = [Row.of(name, busy[split], "itself, with no prompts", quiet, times=True)]
    return rows + [Row.of("", busy[split], one.name, busy[one], times=True) for one in others]


async def _measure(settings: PeersSettings, length: int, turn: Turn) -> Stall:
    def prompt(tokens: int, number: int) -> list[int]:
        return prompt_of(Arrival(0, tokens, 0), number, turn.seed, turn.vocab_size)

    streams: list[list[float]] = [[] for _ in range(_STREAMS)]
    progress = asyncio.Event()

    async def stream(ask: Ask, number: int) -> None:
        def note() -> None:
            streams[number].append(time.perf_counter())
            progress.set()

        while True:
            await ask(prompt(settings.prompt_tokens, number), length, note)

    async def all_have(tokens: int) -> float:
        while min(map(len, streams)) < tokens:
            progress.clear()
            await progress.wait()
        return time.perf_counter()

    def gap(start: float, stop: float) -> float:
        gaps = [b - a for own in streams for a, b in pairwise(own) if b > start and a < stop]
        return 1000 * float(np.percentile(gaps, 99))

    async with (
        connected(turn.settings()) as ask,
        alongside(*(stream(ask, number) for number in range(_STREAMS))),
    ):
        begun = await all_have(4)
        disturbed = await all_have(4 + settings.output_tokens)
        for number in range(_STREAMS, _STREAMS + _PROMPTS):
            await ask(prompt(length, number), 1, lambda: None)
        ended = time.perf_counter()
        await all_have(max(map(len, streams)) + 1)  # so that the last gaps have their ends
    first_token = 1000 * (ended - disturbed) / _PROMPTS
    return Stall(
        gap(begun, min(own[3 + settings.output_tokens] for own in streams)),
        gap(disturbed, ended),
        first_token,
    )


def _plot(path: Path, results: dict[Contender, list[Stall]], length: int) -> None:
    from splitserve.bench.peers.plots import lines

    medians = {
        one: Stall(*map(statistics.median, zip(*own, strict=True))) for one, own in results.items()
    }
    points = [(one.engine, m.first_token, m.busy_gap, one.batch) for one, m in medians.items()]
    x, y = f"Time to first token of {length} tokens, ms", "p99 gap of the running streams, ms"
    lines(path, points, xlabel=x, ylabel=y, yscale="log", title="Labels are batch sizes")
