"""The most requests a second that each server finishes within limits set by the best peer."""

import logging
import statistics
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from splitserve.bench.peers.contenders import Contender
from splitserve.bench.peers.race import Row, Track, Turn
from splitserve.bench.peers.settings import PeersSettings
from splitserve.load.latency import Summary
from splitserve.load.settings import LoadSettings
from splitserve.load.workload import plan_load

logger = logging.getLogger(__name__)

_SLACK = 4  # times the peer's unloaded latencies
_RATE_STEP = 1.6
_MOST_RATES = 8
_UNLOADED_ROUNDS = 3


class _Unloaded(NamedTuple):
    total: float
    first_token: float
    gap: float


async def goodput(track: Track, field: list[Contender], settings: PeersSettings) -> Row:
    """The field is running. The rates fall until no server could do better than its side has."""
    shape = {"prompt_tokens": settings.long_prompt_tokens, "output_tokens": settings.output_tokens}
    alone = partial(_unloaded, shape)
    first = await track.round(field, alone)
    pacer = min((one for one in field if not one.is_ours), key=first.__getitem__)
    again = [(await track.round([pacer], alone))[pacer] for _ in range(_UNLOADED_ROUNDS - 1)]
    pace = _Unloaded(*map(statistics.median, zip(first[pacer], *again, strict=True)))
    limits = LoadSettings(first_token_limit=_SLACK * pace.first_token, gap_limit=_SLACK * pace.gap)

    pattern = plan_load(
        LoadSettings.model_validate(shape | {"rate": 1, "requests": settings.requests})
    )

    async def measure(rate: float, turn: Turn) -> float:
        # One pattern at every rate, stretched to have exactly that rate.
        stretch = (len(pattern) - 1) / rate / (pattern[-1].time or 1)
        arrivals = [replace(arrival, time=stretch * arrival.time) for arrival in pattern]
        observations, seconds = await turn.send(arrivals, rate=rate)
        summary = Summary.of(observations, seconds, limits)
        name = turn.contender.name
        logger.info("%s at %.2f/s: %d good, %.2f/s", name, rate, summary.good, summary.goodput)
        return summary.goodput

    field = await _worth_a_sweep(track, field, partial(_bears_a_prompt, shape, limits))
    curves: dict[Contender, dict[float, float]] = {one: {} for one in field}

    def best(ours: bool) -> tuple[float, str]:
        side = (one for one in field if one.is_ours == ours)
        return max((max(curves[one].values(), default=0), one.name) for one in side)

    ceilings = {one: 1 / unloaded.first_token for one, unloaded in first.items()}
    for rate in (max(ceilings.values()) / _RATE_STEP**step for step in range(_MOST_RATES)):
        hopeful = [one for one in field if best(one.is_ours)[0] < rate <= ceilings[one]]
        for one, value in (await track.round(hopeful, partial(measure, rate))).items():
            curves[one][rate] = value
    for one in field:
        if not curves[one]:  # outdone before its turn came, but the plot should show by how much
            rate = ceilings[one]
            curves[one][rate] = (await track.round([one], partial(measure, rate)))[one]
    if settings.plot_dir:
        from splitserve.bench.peers.plots import lines

        points = [(one.name, *point, None) for one in field for point in curves[one].items()]
        path = settings.plot_dir / "goodput.svg"
        lines(path, points, xlabel="Requests sent a second", ylabel="Goodput, requests a second")
    (ours, our_name), (theirs, their_name) = best(True), best(False)
    within = f"{1000 * _SLACK * pace.first_token:.0f} and {1000 * _SLACK * pace.gap:.0f} ms"
    return Row(
        f"Goodput of {settings.long_prompt_tokens} in and {settings.output_tokens} out, "
        f"within {within}, requests/s",
        f"{ours:.2f} ({our_name.removeprefix('splitserve ')})",
        their_name,
        f"{theirs:.2f}",
        f"{ours / theirs:.2f}" if theirs else "",
    )


async def _worth_a_sweep(
    track: Track, field: list[Contender], bears_a_prompt: Callable[[Turn], Awaitable[bool]]
) -> list[Contender]:
    """Each engine's largest batch, which stalls least often, and those that never stall much."""
    largest = {one.engine: one for one in sorted(field, key=lambda one: one.batch or 0)}.values()
    bearing = await track.round([one for one in field if one not in largest], bears_a_prompt)
    # One of ours that never stalls much does better than its largest.
    outdone = {one.engine for one, bears in bearing.items() if bears and one.is_ours}
    return [one for one in field if bearing.get(one, one.engine not in outdone)]


async def _bears_a_prompt(shape: dict[str, Any], limits: LoadSettings, turn: Turn) -> bool:
    """Whether the first of two requests keeps its typical gap while the second is computed."""
    both, _ = await turn.send(requests=2, streams=2, **shape)
    first, second = sorted(both, key=lambda seen: seen.times[0])
    gaps = [b - a for a, b in pairwise(first.times) if a < second.times[0]]
    return statistics.median(gaps or [0]) <= (limits.gap_limit or 0)


async def _unloaded(shape: dict[str, Any], turn: Turn) -> _Unloaded:
    [seen], _ = await turn.send(requests=1, **shape)
    latencies = seen.latencies()
    gap = statistics.median(latencies["gap"] or latencies["total"])
    return _Unloaded(latencies["total"][0], latencies["first_token"][0], gap)
