"""The workloads whose figure is one time: throughput, a long prompt, and a handoff."""

import statistics
from functools import partial

from splitserve.bench.peers import contenders
from splitserve.bench.peers.contenders import Contender
from splitserve.bench.peers.race import Row, Track, Turn, fastest
from splitserve.bench.peers.settings import PeersSettings
from splitserve.bench.settings import WorkloadSettings
from splitserve.common.base.resources import available_cores, share_cores
from splitserve.figures import spread

_PAIRS_IN_A_ROUND = 4  # a handoff's cost is small beside the noise


async def throughput(
    track: Track, field: list[Contender], load: WorkloadSettings, least_seconds: float = 0
) -> Row:
    """The field is running, as for `first_token`."""

    async def seconds(turn: Turn) -> float:
        shape = load.model_dump(include={"streams", "prompt_tokens", "output_tokens"})
        observations, _ = await turn.send(requests=load.streams, **shape)
        return max(one.times[-1] for one in observations)

    times = await track.race(field, load.rounds, seconds)
    ours, peer = fastest(times, ours=True), fastest(times, ours=False)
    speeds = {one: [load.streams * load.output_tokens / t for t in times[one]] for one in times}
    name = f"{load.streams} x {load.prompt_tokens} in and {load.output_tokens} out, tokens/s"
    row = Row.of(name, speeds[ours], peer.name, speeds[peer], times=False)
    return _with_limit(row, least_seconds, times[ours])


async def first_token(
    track: Track, field: list[Contender], settings: PeersSettings, least_seconds: float
) -> Row:
    length = settings.long_prompt_tokens
    times = await track.race(field, settings.rounds, partial(_time_to_token, length, 1))
    ours, peer = fastest(times, ours=True), fastest(times, ours=False)
    name = f"First token after {length} in, ms"
    row = Row.of(
        name, _milliseconds(times[ours]), peer.name, _milliseconds(times[peer]), times=True
    )
    return _with_limit(row, least_seconds, times[ours])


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


def _with_limit(row: Row, least_seconds: float, times: list[float]) -> Row:
    share = least_seconds / statistics.median(times)
    return row._replace(of_limit=f"{share:.0%}") if share else row
