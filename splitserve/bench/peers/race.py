"""Servers take turns at the same fresh prompts, because a machine's speed drifts."""

import itertools
import logging
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from splitserve.bench.peers.contenders import Contender
from splitserve.common.base.errors import FatalError
from splitserve.figures import spread
from splitserve.load.latency import Observation
from splitserve.load.serve import run_load
from splitserve.load.settings import ServeSettings
from splitserve.load.traces import Arrival
from splitserve.load.workload import plan_load

logger = logging.getLogger(__name__)

T = TypeVar("T")

_CLEARLY_SLOWER = 1.3
COLUMNS = ["Workload", "splitserve", "Against", "Its figure", "Ratio", "Of the hardware's limit"]


class Row(NamedTuple):
    workload: str
    ours: str
    against: str = ""
    theirs: str = ""
    ratio: str = ""
    of_limit: str = ""

    @classmethod
    def of(
        cls, workload: str, ours: list[float], against: str, theirs: list[float], *, times: bool
    ) -> "Row":
        """Takes figures by round. The ratio says how many times as fast we are."""
        spec = ".1f" if statistics.median(ours) < 100 else ".0f"
        if not theirs:
            return cls(workload, spread(ours, spec))
        ratios = [b / a if times else a / b for a, b in zip(ours, theirs, strict=True)]
        return cls(
            workload, spread(ours, spec), against, spread(theirs, spec), spread(ratios, ".2f")
        )


@dataclass(frozen=True, slots=True)
class Turn:
    contender: Contender
    url: str
    seed: int
    vocab_size: int

    def settings(self, **load: Any) -> ServeSettings:
        return ServeSettings(url=self.url, seed=self.seed, vocab_size=self.vocab_size, **load)

    async def send(
        self, arrivals: list[Arrival] | None = None, **load: Any
    ) -> tuple[list[Observation], float]:
        """Takes the flags of `bench serve`. No figure is worth having from a server that fails."""
        settings = self.settings(**load)
        arrivals = arrivals or plan_load(settings)
        observations, seconds = await run_load(settings, arrivals, progress=False, skip_idle=True)
        if error := next((one.error for one in observations if one.error), None):
            raise FatalError(f"a request to {self.contender.name} failed: {error}")
        return observations, seconds


class Track:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._urls: dict[Contender, str] = {}
        self._seeds = itertools.count()

    @asynccontextmanager
    async def running(
        self,
        contenders: Iterable[Contender],
        warm_up: Callable[[Turn], Awaitable[object]] | None = None,
    ) -> AsyncIterator[None]:
        async with AsyncExitStack() as servers:
            for contender in contenders:
                logger.info("Starting %s", contender.name)
                self._urls[contender] = await servers.enter_async_context(contender.start())
                await self.round([contender], warm_up or _warm_up)
            yield

    async def round(
        self, contenders: Iterable[Contender], measure: Callable[[Turn], Awaitable[T]]
    ) -> dict[Contender, T]:
        """One that is not running has no URL."""
        seed = next(self._seeds)
        turns = [Turn(one, self._urls.get(one, ""), seed, self._vocab_size) for one in contenders]
        return {turn.contender: await measure(turn) for turn in turns}

    async def race(
        self, contenders: list[Contender], rounds: int, seconds: Callable[[Turn], Awaitable[float]]
    ) -> dict[Contender, list[float]]:
        """A peer that is clearly slower than another drops out, and is not in the result."""
        times: dict[Contender, list[float]] = {contender: [] for contender in contenders}
        for number in range(1, rounds + 1):
            for contender, taken in (await self.round(times, seconds)).items():
                times[contender].append(taken)
            latest = "; ".join(f"{one.name} {taken[-1]:.3f} s" for one, taken in times.items())
            logger.info("Round %d: %s", number, latest)
            peers = {one: min(taken) for one, taken in times.items() if not one.is_ours}
            for peer, best in peers.items():
                if best > _CLEARLY_SLOWER * min(peers.values()):
                    del times[peer]
        return times


async def _warm_up(turn: Turn) -> None:
    await turn.send(requests=2, streams=2, prompt_tokens=16, output_tokens=4)
