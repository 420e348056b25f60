"""Drives an engine from asyncio.

All scheduling state lives on the event loop, so it needs no lock. Only a step's arithmetic goes
to another thread, where it runs without the GIL while the loop serves the network.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NoReturn

from splitserve.common.engine.engine import Engine
from splitserve.common.engine.scheduler import Step
from splitserve.common.engine.sequence import Sequence
from splitserve.common.engine.step import Chunk, Outcome, StepSize
from splitserve.common.errors import RankError, UnavailableError
from splitserve.common.parallel.lockstep import Lockstep
from splitserve.common.telemetry.rates import Rate

_TIMER_SLACK_SECONDS = 0.01

Until = Callable[[Callable[[], object]], Awaitable[None]]


class EngineLoop:
    def __init__(
        self,
        engine: Engine,
        step_timeout: float,
        quarantine_timeout: float,
        lockstep: Lockstep | None = None,
        broadcast: Callable[[list[Chunk], StepSize], None] = lambda *_: None,
    ) -> None:
        """`broadcast` gives each step to the replica's other ranks."""
        self.engine = engine
        self.steps = 0
        self.prefill_rate = Rate()
        self._step_timeout = step_timeout
        self._quarantine_timeout = quarantine_timeout
        self._lockstep = lockstep or Lockstep()
        self._broadcast = broadcast
        self._compute = ThreadPoolExecutor(1, "compute", engine.runner.device.activate)
        self._waiter = ThreadPoolExecutor(1, "waiter")
        self._in_flight: deque[tuple[Step, asyncio.Future[list[Outcome]]]] = deque()
        self._work = asyncio.Event()
        self._watchers: dict[Sequence, asyncio.Event] = {}

    async def run(self) -> NoReturn:
        """Raises if a step fails or hangs. The process then exits, so its peers find out."""
        while True:
            self._fill_pipeline()
            if not self._in_flight:
                await self._work.wait()
                continue
            (step, running), started = self._in_flight[0], time.perf_counter()
            try:
                async with asyncio.timeout(self._step_timeout):
                    while not running.done():
                        self._fill_pipeline()
                        await self._work.wait()
            except TimeoutError:
                raise RankError(
                    f"a step took over {self._step_timeout:g} s (--step-timeout)."
                ) from None
            self._in_flight.popleft()
            self.steps += 1
            if (size := StepSize.of(list(step.chunks.values()))).prefills:
                self.prefill_rate.add(size.tokens, time.perf_counter() - started)
            self.engine.scheduler.commit(step, running.result())
            self._notify(step.chunks)

    @contextmanager
    def scheduled(self, sequence: Sequence) -> Iterator[Until]:
        """Runs the sequence while the block lasts. Yields a way to wait for a condition on it."""
        self.engine.add(sequence)
        changed = self._watchers[sequence] = asyncio.Event()

        async def until(condition: Callable[[], object]) -> None:
            while not condition():
                changed.clear()
                await changed.wait()

        self.wake()
        try:
            yield until
        finally:
            del self._watchers[sequence]
            self.engine.scheduler.release(sequence)
            self.wake()

    @contextmanager
    def pinned(self, blocks: list[int], slots: list[int]) -> Iterator[None]:
        scheduler = self.engine.scheduler
        with ExitStack() as pins:
            pins.callback(self.wake)
            pins.enter_context(scheduler.pool.pinned(blocks))
            if scheduler.states:
                pins.enter_context(scheduler.states.pool.pinned(slots))
            yield

    def wake(self, *changed: Sequence) -> None:
        """Something may have become schedulable, or these sequences changed outside a step."""
        self._work.set()
        self._notify(changed)

    def _fill_pipeline(self) -> None:
        self._work.clear()
        while len(self._in_flight) < self.engine.scheduler.config.depth:
            step = self.engine.scheduler.next_step()
            self._notify(step.admitted)
            if not step.chunks:
                self._limit_quarantine()
                if not self._lockstep.is_awaited:
                    return
            chunks, outcomes = list(step.chunks.values()), Future[list[Outcome]]()
            running = asyncio.wrap_future(outcomes)
            running.add_done_callback(lambda _: self._work.set())
            self._in_flight.append((step, running))
            self._lockstep.propose(StepSize.of(chunks), partial(self._start, chunks, outcomes))

    def _start(
        self, chunks: list[Chunk], outcomes: Future[list[Outcome]], padded: StepSize
    ) -> None:
        runner = self.engine.runner

        def launch() -> None:
            with _reporting_to(outcomes):
                wait = runner.launch(chunks, padded)
                if runner.device.is_gpu:  # this thread is then free to launch the next step
                    self._waiter.submit(finish, wait)
                else:
                    finish(wait)

        def finish(wait: Callable[[], list[Outcome]]) -> None:
            with _reporting_to(outcomes):
                outcomes.set_result(wait())

        self._broadcast(chunks, padded)
        self._compute.submit(launch)

    def _limit_quarantine(self) -> None:
        """It lasts as long as an owner stays stopped, and the whole queue waits behind it."""
        stuck, loop = self.engine.scheduler.stuck, asyncio.get_running_loop()
        if stuck is None or any(step.chunks for step, _ in self._in_flight):
            return
        if stuck.deadline is None:
            stuck.deadline = loop.time() + self._quarantine_timeout
            loop.call_at(stuck.deadline + _TIMER_SLACK_SECONDS, self.wake)
        elif loop.time() >= stuck.deadline:
            stuck.error = UnavailableError("the KV pool is held by reads from a stalled worker")
            self.engine.scheduler.release(stuck)
            self.wake(stuck)

    def _notify(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            if changed := self._watchers.get(sequence):
                changed.set()


@contextmanager
def _reporting_to(outcomes: Future[list[Outcome]]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        outcomes.set_exception(error)
