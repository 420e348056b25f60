"""`splitserve bench serve`: puts a load on a server, and reports what its clients saw."""

import asyncio
import time
from collections.abc import Iterator
from typing import Never

from tqdm import tqdm

from splitserve.common.base.errors import FatalError, RequestError
from splitserve.common.base.tasks import task_group
from splitserve.load.endpoints import Ask, connected
from splitserve.load.latency import Observation, Summary
from splitserve.load.report import check_outputs, describe, save
from splitserve.load.settings import ServeSettings
from splitserve.load.traces import Arrival
from splitserve.load.workload import plan_load, prompt_of


async def measure_serving(settings: ServeSettings) -> None:
    check_outputs(settings)
    observations, seconds = await run_load(settings, plan_load(settings))
    summary = Summary.of(observations, seconds, settings)
    print(f"\n{describe(summary, settings)}")
    save(settings, summary, observations)
    if not summary.requests_per_second:
        raise FatalError("every request failed.")


async def run_load(
    settings: ServeSettings, arrivals: list[Arrival], progress: bool = True, skip_idle: bool = False
) -> tuple[list[Observation], float]:
    """Returns each request's times, and how long they all took.

    With `skip_idle`, the clock jumps to the next arrival whenever no request is open.
    """
    async with connected(settings) as ask:
        with tqdm(total=len(arrivals), unit=" requests", disable=not progress) as bar:
            run = _LoadRun(settings, ask, bar)
            async with task_group() as clients:
                if settings.streams or not (settings.rate or settings.trace):
                    remaining = iter(enumerate(arrivals))
                    for _ in range(min(settings.streams or 1, len(arrivals))):
                        clients.create_task(run.send_in_turn(remaining))
                else:
                    sent: list[asyncio.Task[None]] = []
                    for number, arrival in enumerate(arrivals):
                        await run.wait_until(arrival.time, sent if skip_idle else None)
                        # From when it was due, so that a client that lags hides no wait.
                        due = min(arrival.time, run.now())
                        sent.append(clients.create_task(run.send(number, arrival, due)))
            return run.observations, run.now()


class _LoadRun:
    def __init__(self, settings: ServeSettings, ask: Ask, bar: "tqdm[Never]") -> None:
        self.observations: list[Observation] = []
        self._settings = settings
        self._ask = ask
        self._bar = bar
        self._failures = 0
        self._started = time.perf_counter()

    def now(self) -> float:
        return time.perf_counter() - self._started

    async def wait_until(self, moment: float, or_for: list[asyncio.Task[None]] | None) -> None:
        if or_for:
            await asyncio.wait(or_for, timeout=max(0, moment - self.now()))
            if all(task.done() for task in or_for):
                self._started -= max(0, moment - self.now())
        await asyncio.sleep(moment - self.now())

    async def send_in_turn(self, remaining: Iterator[tuple[int, Arrival]]) -> None:
        for number, arrival in remaining:
            await self.send(number, arrival)

    async def send(self, number: int, arrival: Arrival, due: float | None = None) -> None:
        settings, wanted = self._settings, arrival.output_tokens
        prompt = prompt_of(arrival, number, settings.seed, settings.vocab_size)
        self.observations.append(
            seen := Observation(self.now() if due is None else due, len(prompt))
        )
        try:
            async with asyncio.timeout(settings.request_timeout):
                count = await self._ask(
                    prompt, wanted, lambda: seen.times.append(self.now()), arrival.fields
                )
            if count != wanted:
                raise RequestError("the reply's length is not max_tokens. Is ignore_eos honoured?")
            seen.output_tokens = count
        except (RequestError, TimeoutError) as error:
            seen.error = str(error) or "it outlasted --request-timeout"
            self._failures += 1
            self._bar.set_postfix(failed=self._failures, refresh=False)
        self._bar.update()
