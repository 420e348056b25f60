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
from splitserve.common.base.tasks import alongside, together
from splitserve.load.endpoints import Ask, connected
from splitserve.load.traces import Arrival
from splitserve.load.workload import prompt_of

logger = logging.getLogger(__name__)

_STREAMS = 4
_PROMPTS = 3  # in each round
_SECONDS_APART = 1
_MOST_ROUNDS = 3
_SETTLING_TOKENS = 4


class _Stall(NamedTuple):
    gap: float  # the 99th percentile of the streams', in milliseconds
    first_token: float  # the mean of the long prompts', likewise
    tokens: int  # that each stream had by the end


async def stalls(
    track: Track, split: Contender, others: list[Contender], settings: PeersSettings
) -> list[Row]:
    """They are all running."""
    length = settings.long_prompt_tokens * 3 // 2
    measure = partial(_measure, settings.prompt_tokens, length)
    results: dict[Contender, list[_Stall]] = {one: [] for one in (split, *others)}
    for _ in range(min(settings.rounds, _MOST_ROUNDS)):
        for one, stall in (await track.round(reversed(results), measure)).items():
            logger.info("%s: gaps of %.1f ms, first tokens in %.0f ms", one.name, *stall[:2])
            results[one].append(stall)
    # As many tokens, because a step takes longer as its contexts grow.
    undisturbed = partial(measure, quiet_tokens=results[split][-1].tokens)
    quiet = (await track.round([split], undisturbed))[split].gap
    if settings.plot_dir:
        _plot(settings.plot_dir / "stalls.svg", results, length)
    name = f"p99 gap of {_STREAMS} streams while {_PROMPTS} prompts of {length} come, 1 + 1, ms"
    busy = {one: [stall.gap for stall in own] for one, own in results.items()}
    alone = Row.of(
        name, busy[split], "itself, with no prompts", [quiet] * len(busy[split]), times=True
    )
    rows = [alone._replace(theirs=f"{quiet:.1f}")]  # measured once, so it has no range
    return rows + [Row.of("", busy[split], one.name, busy[one], times=True) for one in others]


async def _measure(short: int, long: int, turn: Turn, quiet_tokens: int = 0) -> _Stall:
    def prompt(tokens: int, number: int) -> list[int]:
        return prompt_of(Arrival(0, tokens, 0), number, turn.seed, turn.vocab_size)

    streams: list[list[float]] = [[] for _ in range(_STREAMS)]
    progress = asyncio.Event()

    async def stream(ask: Ask, number: int) -> None:
        def note() -> None:
            streams[number].append(time.perf_counter())
            progress.set()

        while True:
            await ask(prompt(short, number), long, note, {})

    async def disturb(ask: Ask, number: int) -> float:
        await asyncio.sleep(number * _SECONDS_APART)
        sent = time.perf_counter()
        await ask(prompt(long, _STREAMS + number), 1, lambda: None, {})
        return time.perf_counter() - sent

    async def all_have(tokens: int) -> None:
        while min(map(len, streams)) < tokens:
            progress.clear()
            await progress.wait()

    async with (
        connected(turn.settings()) as ask,
        alongside(*(stream(ask, number) for number in range(_STREAMS))),
    ):
        await all_have(_SETTLING_TOKENS)
        start = time.perf_counter()
        waits = await together(disturb(ask, n) for n in range(0 if quiet_tokens else _PROMPTS))
        await all_have(quiet_tokens)
        stop, tokens = time.perf_counter(), min(map(len, streams))
        await all_have(max(map(len, streams)) + 1)  # so that the last gaps have their ends
    gaps = [b - a for own in streams for a, b in pairwise(own) if b > start and a < stop]
    return _Stall(1000 * float(np.percentile(gaps, 99)), 1000 * sum(waits) / _PROMPTS, tokens)


def _plot(path: Path, results: dict[Contender, list[_Stall]], length: int) -> None:
    from splitserve.bench.peers.plots import lines

    medians = {
        one: _Stall(*map(statistics.median, zip(*own, strict=True))) for one, own in results.items()
    }
    points = [(one.engine, m.first_token, m.gap, one.batch) for one, m in medians.items()]
    x, y = f"Time to first token of {length} tokens, ms", "p99 gap of the running streams, ms"
    lines(path, points, xlabel=x, ylabel=y, yscale="log", title="Labels are batch sizes")
