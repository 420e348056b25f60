"""The workloads whose figure is one time: throughput, long prompts, a handoff and the start."""

import logging
import statistics
import time
from dataclasses import replace
from functools import partial

from splitserve.bench.peers import contenders
from splitserve.bench.peers.contenders import Contender
from splitserve.bench.peers.race import Row, Track, Turn
from splitserve.bench.peers.settings import PeersSettings
from splitserve.bench.settings import WorkloadSettings
from splitserve.common.base.resources import available_cores, share_cores
from splitserve.figures import spread

logger = logging.getLogger(__name__)

_FIRST_PROMPT_TOKENS = 16
_PAIRS_IN_A_ROUND = 4  # a handoff's cost is small beside the noise


async def throughput(
    track: Track, field: list[Contender], load: WorkloadSettings, least_seconds: float = 0
) -> Row:
    """The field is running, as for `first_token`."""
    times = await track.race(field, load.rounds, partial(time_streams, load))
    return throughput_row(load, times, least_seconds)


async def time_streams(load: WorkloadSettings, turn: Turn) -> float:
    shape = load.model_dump(include={"streams", "prompt_tokens", "output_tokens"})
    observations, _ = await turn.send(requests=load.streams, **shape)
    return max(one.times[-1] for one in observations)


def throughput_row(
    load: WorkloadSettings, times: dict[Contender, list[float]], least_seconds: float = 0
) -> Row:
    name = f"{load.streams} x {load.prompt_tokens} in and {load.output_tokens} out, tokens/s"
    return _against_the_best(name, times, least_seconds, load.streams * load.output_tokens)


async def first_token(
    track: Track, field: list[Contender], settings: PeersSettings, least_seconds: float
) -> Row:
    length = settings.long_prompt_tokens
    times = await track.race(field, settings.rounds, partial(_time_to_token, length, 1))
    return _against_the_best(f"First token after {length} in, ms", times, least_seconds)


async def long_context(
    track: Track, field: list[Contender], settings: PeersSettings, least_seconds: float
) -> Row:
    """Every round has the same prompt, which each server computes once and then has cached."""
    length, count = settings.context_tokens, settings.output_tokens

    async def seconds(output_tokens: int, turn: Turn) -> float:
        same = replace(turn, seed=-1)
        [seen], _ = await same.send(requests=1, prompt_tokens=length, output_tokens=output_tokens)
        logger.info("%s: first token in %.2f s", turn.contender.name, seen.times[0] - seen.due)
        return seen.times[-1] - seen.times[0]

    await track.round(field, partial(seconds, 1))
    times = await track.race(field, settings.rounds, partial(seconds, count))
    return _against_the_best(f"Decode after {length} in, tokens/s", times, least_seconds, count - 1)


async def start(track: Track, settings: PeersSettings) -> Row:
    async def seconds(turn: Turn) -> float:
        began = time.perf_counter()
        async with turn.contender.start() as url:
            await _time_to_token(_FIRST_PROMPT_TOKENS, 1, replace(turn, url=url))
            return time.perf_counter() - began

    field = [contenders.command_line(settings)]
    field += [contenders.command_line(settings, settings.against)] if settings.against else []
    times = await track.race(field, settings.rounds, seconds)
    return _against_the_best("From `splitserve up` to the first token, ms", times)


async def tensor_parallel(track: Track, settings: PeersSettings) -> list[Row]:
    """Two ranks against one with all the cores, and against the two of another checkout."""
    ours = contenders.command_line(settings, None, "--prefill=0", "--tp=2")
    others = [replace(contenders.aggregated(settings), engine="TP 1", is_ours=False)]
    if settings.against:
        others.append(contenders.command_line(settings, settings.against, "--prefill=0", "--tp=2"))
    rows = []
    async with track.running(field := [ours, *others]):
        for load in settings.model_copy(update={"streams": 1}), settings:
            rounds = [
                await track.round(field, partial(time_streams, load)) for _ in range(load.rounds)
            ]
            for other in others:
                row = throughput_row(load, {one: [r[one] for r in rounds] for one in (ours, other)})
                rows.append(row._replace(workload=f"TP 2, {row.workload}"))
    return rows


async def handoff(track: Track, settings: PeersSettings) -> Row:
    threads, _ = share_cores(available_cores(), [1, 1])
    split = contenders.disaggregated(settings, disagg="always")
    whole = contenders.aggregated(settings, threads=threads)
    measure = partial(_time_to_token, settings.long_prompt_tokens, 2)
    async with track.running([split, whole]):
        times = await track.race([split, whole], _PAIRS_IN_A_ROUND * settings.rounds, measure)
    added = [ours / theirs - 1 for ours, theirs in zip(times[split], times[whole], strict=True)]
    return Row(
        f"Second token after {settings.long_prompt_tokens} in, 1 + 1, ms",
        spread(_milliseconds(times[split]), ".0f"),
        f"aggregated, --threads {threads}",
        spread(_milliseconds(times[whole]), ".0f"),
        f"{statistics.median(added):+.1%} ({min(added):+.1%} to {max(added):+.1%})",
    )


async def _time_to_token(prompt_tokens: int, count: int, turn: Turn) -> float:
    [seen], _ = await turn.send(requests=1, prompt_tokens=prompt_tokens, output_tokens=count)
    return seen.times[-1] - seen.due


def _milliseconds(seconds: list[float]) -> list[float]:
    return [1000 * value for value in seconds]


def _against_the_best(
    name: str, times: dict[Contender, list[float]], least_seconds: float = 0, tokens: int = 0
) -> Row:
    """In tokens a second, or without `tokens` in milliseconds. There may be no peer."""

    def figures(seconds: list[float]) -> list[float]:
        return [tokens / value for value in seconds] if tokens else _milliseconds(seconds)

    [ours] = (taken for one, taken in times.items() if one.is_ours)
    peers = [(one.name, taken) for one, taken in times.items() if not one.is_ours]
    peer, theirs = min(peers, key=lambda peer: statistics.median(peer[1]), default=("", []))
    row = Row.of(name, figures(ours), peer, figures(theirs), times=not tokens)
    share = least_seconds / statistics.median(ours)
    return row._replace(of_limit=f"{share:.0%}") if share else row
