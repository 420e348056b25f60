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

from splitserve.common.base.errors import RankError, UnavailableError
from splitserve.common.base.tasks import mark_error_as_seen, task_group
from splitserve.common.cache.copies import Copy
from splitserve.common.engine.engine import Engine, give
from splitserve.common.engine.lockstep import Lockstep
from splitserve.common.runner.phases import Capture, Shot
from splitserve.common.runner.recorder import Recorder
from splitserve.common.scheduler.batching import Step
from splitserve.common.scheduler.prefix_cache import Loan
from splitserve.common.scheduler.sequence import Sequence, State
from splitserve.common.scheduler.step import Chunk, Outcome, StepSize
from splitserve.common.telemetry.rates import Rate

_TIMER_SLACK_SECONDS = 0.01

Until = Callable[[Callable[[], object]], Awaitable[None]]


class Followers:
    """The replica's other ranks: by default, none."""

    def run(self, chunks: list[Chunk], padded: StepSize, shot: Shot | None) -> None:
        pass

    def copy(self, copies: list[Copy]) -> None:
        pass


class EngineLoop:
    def __init__(
        self,
        engine: Engine,
        step_timeout: float,
        quarantine_timeout: float,
        lockstep: Lockstep | None = None,
        followers: Followers | None = None,
        rank: int = 0,
    ) -> None:
        self.engine = engine
        self.steps = 0
        self.step_seconds = 0.0
        self.step_tokens = 0
        self.prefill_rate = Rate()
        self.capture: Capture | None = None
        self._recorder = Recorder(engine.runner.device, rank)
        self._step_timeout = step_timeout
        self._quarantine_timeout = quarantine_timeout
        self._lockstep = lockstep or Lockstep()
        self._followers = followers or Followers()
        self._waiter = ThreadPoolExecutor(1, "waiter", engine.runner.device.activate)
        self._in_flight: deque[tuple[Step, StepSize, asyncio.Future[list[Outcome]]]] = deque()
        self._stuck: tuple[Sequence, float] | None = None  # and its deadline
        self._work = asyncio.Event()
        self._watchers: dict[Sequence, asyncio.Event] = {}

    async def run(self) -> None:
        """Raises if a step fails or hangs. The process then exits, so its peers find out."""
        async with task_group() as asides:
            while True:
                self._fill_pipeline()
                if not self._in_flight:
                    await self._work.wait()
                    continue
                for sequence in (await self._retire_step()).chunks:
                    if sequence.logits and sequence.state is State.DRAWING:
                        asides.create_task(self._complete_draw(sequence))

    @contextmanager
    def scheduled(self, sequence: Sequence) -> Iterator[Until]:
        """Runs it and its siblings while the block lasts. Yields a way to wait for a condition."""
        family, changed = [sequence, *sequence.siblings], asyncio.Event()
        self.engine.add(sequence)
        self._watchers.update(dict.fromkeys(family, changed))

        async def until(condition: Callable[[], object]) -> None:
            while not condition():
                changed.clear()
                await changed.wait()

        self.wake()
        try:
            yield until
        finally:
            for member in reversed(family):  # or the first would fork those still unborn
                del self._watchers[member]
                self.engine.scheduler.release(member)
            self.wake()

    async def draw(self, sequence: Sequence, logits: bytes) -> None:
        """Gives its `drawers` their next tokens, and holds up no step."""
        drawers = sequence.drawers
        if sequence.picker and (guide := sequence.picker.guide):
            # Here, so that a slow grammar does not tie up a thread that others need.
            await asyncio.wait([mask := asyncio.wrap_future(guide.masks(len(sequence.tokens)))])
            mark_error_as_seen(mask)
        give(drawers, await asyncio.to_thread(self.engine.draw_aside, drawers, logits))
        self._notify([sequence])

    def issue_copies(self) -> None:
        """Must come between a change in the pools and the step or transfer that depends on it."""
        if copies := self.engine.scheduler.cache.take_copies():
            self._followers.copy(copies)
            self.engine.compute.copy(copies)

    @contextmanager
    def pinned(self, blocks: list[int], slots: list[int]) -> Iterator[None]:
        scheduler = self.engine.scheduler
        with ExitStack() as pins:
            pins.callback(self.wake)
            pins.enter_context(scheduler.pool.pinned(blocks))
            if scheduler.states:
                pins.enter_context(scheduler.states.pool.pinned(slots))
            yield

    @contextmanager
    def lending(self, sequence: Sequence, first: int) -> Iterator[Loan | None]:
        try:
            with self.engine.scheduler.cache.lend(sequence, first) as loan:
                yield loan
        finally:
            self.wake()

    def wake(self, *changed: Sequence) -> None:
        """Something may have become schedulable, or these sequences changed outside a step."""
        self._work.set()
        self._notify(changed)

    async def _retire_step(self) -> Step:
        (step, size, running), started = self._in_flight[0], time.perf_counter()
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
        self.step_seconds += (seconds := time.perf_counter() - started)
        self.step_tokens += size.tokens
        if step.computes_prompts:
            self.prefill_rate.add(size.tokens, seconds)
        self.engine.scheduler.commit(step, running.result())
        self._notify(step.chunks)
        return step

    async def _complete_draw(self, sequence: Sequence) -> None:
        await self.draw(sequence, sequence.logits)
        self.engine.scheduler.complete_draw(sequence)
        self.wake(sequence)

    def _fill_pipeline(self) -> None:
        self._work.clear()
        while len(self._in_flight) < self.engine.scheduler.depth:
            step = self.engine.scheduler.next_step()
            self.issue_copies()
            self._notify(step.admitted + step.paused)
            if step.admitted:
                self._stuck = None
            if not step.chunks:
                self._limit_quarantine()
                if not self._lockstep.is_awaited:
                    return
            size, outcomes = StepSize.of(list(step.chunks.values())), Future[list[Outcome]]()
            running = asyncio.wrap_future(outcomes)
            running.add_done_callback(lambda _: self._work.set())
            self._in_flight.append((step, size, running))
            self._lockstep.propose(size, partial(self._start, step, outcomes))

    def _start(self, step: Step, outcomes: Future[list[Outcome]], padded: StepSize) -> None:
        runner, chunks = self.engine.runner, list(step.chunks.values())
        shot = self.capture.pick(step) if self.capture else None
        if self.capture and self.capture.is_complete:
            self.capture = None
        recording = self._recorder.step(padded, shot)

        def launch() -> None:
            with recording:
                wait = self.engine.launch(step, padded)
            if runner.device.is_gpu:  # this thread is then free to launch the next step
                self._waiter.submit(finish, wait).add_done_callback(report_failure)
            else:
                finish(wait)

        def finish(wait: Callable[[], list[Outcome]]) -> None:
            outcomes.set_result(wait())

        def report_failure(work: Future[None]) -> None:
            if (error := work.exception()) and not outcomes.done():
                outcomes.set_exception(error)

        self._followers.run(chunks, padded, shot)
        self.engine.compute.submit(launch).add_done_callback(report_failure)

    def _limit_quarantine(self) -> None:
        """It lasts as long as an owner stays stopped, and the whole queue waits behind it."""
        stuck, loop = self.engine.scheduler.stuck, asyncio.get_running_loop()
        if stuck is None or any(step.chunks for step, *_ in self._in_flight):
            self._stuck = None
            return
        if self._stuck is None or self._stuck[0] is not stuck:
            self._stuck = stuck, loop.time() + self._quarantine_timeout
            loop.call_later(self._quarantine_timeout + _TIMER_SLACK_SECONDS, self.wake)
        elif loop.time() >= self._stuck[1]:
            stuck.error = UnavailableError("the KV pool is held by reads from a stalled worker")
            self.engine.scheduler.release(stuck)
            self.wake(stuck)

    def _notify(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            if changed := self._watchers.get(sequence):
                changed.set()
