"""Drives an engine from asyncio, and is all that services see of it.

All scheduling state lives on the event loop, so it needs no lock. Only a step's arithmetic goes
to another thread, where it runs without the GIL while the loop serves the network.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from splitserve.common.base.errors import RankError, UnavailableError
from splitserve.common.base.tasks import task_group
from splitserve.common.cache.keys import is_public
from splitserve.common.cache.pool import Copy
from splitserve.common.engine.engine import Engine
from splitserve.common.engine.handle import RequestHandle
from splitserve.common.engine.info import EngineStats, PoolStats
from splitserve.common.engine.lockstep import Lockstep
from splitserve.common.runner.phases import ProfileCapture, ProfiledStep
from splitserve.common.runner.recorder import StepRecorder
from splitserve.common.scheduler.batching import Step
from splitserve.common.scheduler.cache_manager import Loan
from splitserve.common.scheduler.request import EngineRequest
from splitserve.common.scheduler.sequence import Sequence, State
from splitserve.common.scheduler.step import Chunk, ChunkOutput, StepSize
from splitserve.common.telemetry.rates import Rate

_TIMER_SLACK_SECONDS = 0.01


class FollowerRanks:
    """The replica's other ranks: by default, none."""

    def run(self, chunks: list[Chunk], padded: StepSize, profiled: ProfiledStep | None) -> None:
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
        followers: FollowerRanks | None = None,
        rank: int = 0,
    ) -> None:
        self.info = engine.info
        self.journal = engine.scheduler.cache.journal
        self.capture: ProfileCapture | None = None
        self._engine = engine
        self._scheduler = engine.scheduler
        self.prefill_rate = Rate()
        self._recorder = StepRecorder(engine.runner.device, rank)
        self._step_timeout = step_timeout
        self._quarantine_timeout = quarantine_timeout
        self._lockstep = lockstep or Lockstep()
        self._followers = followers or FollowerRanks()
        self._waiter = ThreadPoolExecutor(1, "waiter", engine.runner.device.activate)
        self._in_flight: deque[tuple[Step, StepSize, asyncio.Future[list[ChunkOutput]]]] = deque()
        self._stuck: tuple[Sequence, float] | None = None  # and its deadline
        self._work = asyncio.Event()
        self._handles: dict[Sequence, RequestHandle] = {}
        self._asides = asyncio.TaskGroup()
        self._encoding: dict[Sequence, asyncio.Task[None]] = {}
        self.images = engine.images

    async def run(self) -> None:
        """Raises if a step fails or hangs. The process then exits, so its peers find out."""
        async with task_group() as self._asides:
            while True:
                self._fill_pipeline()
                if not self._in_flight:
                    await self._work.wait()
                    continue
                for sequence in (await self._retire_step()).chunks:
                    if sequence.output.logits and sequence.state is State.SAMPLING:
                        self._asides.create_task(self._complete_sampling(sequence))

    @contextmanager
    def submit(
        self, request: EngineRequest, on_news: Callable[[], None] = lambda: None
    ) -> Iterator[RequestHandle]:
        """Runs it while the block lasts. The end of the block is the one way to release it."""
        sequences = Sequence.for_choices(request)
        if not sequences[0].finished:
            self._engine.add(sequences[0])
        handle = RequestHandle(self._engine, sequences, self.wake, on_news)
        self._handles.update(dict.fromkeys(sequences, handle))
        self.wake()
        try:
            yield handle
        finally:
            for sequence in sequences:
                del self._handles[sequence]
                if encoding := self._encoding.pop(sequence, None):
                    encoding.cancel()
            handle.release()

    @contextmanager
    def lend(self, request: EngineRequest) -> Iterator[Loan | None]:
        """Holds what is cached of an export's prompt, if any is of use. Nothing is computed."""
        sequence = Sequence(request)
        sequence.cache.parked_at = len(request.prompt) - 1 if request.resumed else 0
        try:
            with self._scheduler.cache.lend(sequence, request.export.first_missing) as loan:
                yield loan
        finally:
            self.wake()

    @contextmanager
    def holding(self, keys: list[bytes]) -> Iterator[list[int] | None]:
        """The blocks of group 0 with those keys, if it has them all."""
        pool = self._scheduler.cache.pools[0]
        is_cached = all(key in pool for key in keys) and pool.available(keys) >= 0
        blocks = pool.claim(keys) if is_cached else None
        try:
            yield blocks
        finally:
            pool.release(blocks or [])
            self.wake()

    def set_suspended(self, is_suspended: bool) -> None:
        """While it is, nothing is admitted, and whatever generates is parked."""
        self._scheduler.suspended = is_suspended
        self.wake()

    def evict_all(self) -> None:
        for pool in self._scheduler.cache.pools:
            pool.evict_all()

    def clear_cache(self) -> None:
        """Of all that no request holds, in the host tier too."""
        self.images.clear()
        for pool in self._scheduler.cache.pools:
            for key in pool.findable():
                pool.discard(key)

    def cached_keys(self) -> list[list[bytes]]:
        """For each pool, those that other workers could ask for."""
        return [list(filter(is_public, pool.findable())) for pool in self._scheduler.cache.pools]

    def stats(self) -> EngineStats:
        scheduler = self._scheduler
        return EngineStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            generating=scheduler.generating,
            queued_tokens=scheduler.queued_tokens,
            pools=[PoolStats.of(pool) for pool in scheduler.cache.pools],
            prefill_tokens_per_second=self.prefill_rate.per_second,
            **vars(scheduler.totals),
        )

    def issue_copies(self) -> None:
        """Must come between a change in the pools and the step or transfer that depends on it."""
        if copies := self._scheduler.cache.take_copies():
            self._followers.copy(copies)
            self._engine.compute.copy(copies)

    async def finish_steps(self) -> None:
        """Returns once the steps that are now in flight have been computed."""
        if steps := [running for *_, running in self._in_flight]:
            await asyncio.wait(steps)

    def wake(self) -> None:
        """Something may have become schedulable."""
        self._work.set()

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
        self._scheduler.totals.count_step(step, seconds := time.perf_counter() - started)
        if step.computes_prompts:
            self.prefill_rate.add(size.tokens, seconds)
        self._scheduler.commit(step, running.result())
        self._notify(step.chunks)
        return step

    async def _complete_sampling(self, sequence: Sequence) -> None:
        await self._engine.sample_aside(sequence, sequence.output.logits)
        self._scheduler.complete_sampling(sequence)
        self.wake()
        self._notify([sequence])

    async def _encode(self, sequence: Sequence) -> None:
        await self._engine.encode(sequence)
        self.wake()
        self._notify([sequence])

    def _tend_encodings(self) -> None:
        """A sequence that was preempted starts again, as it may then lack other images."""
        due = self._scheduler.to_encode
        for sequence in [s for s in self._encoding if s.state is not State.ENCODING or s in due]:
            self._encoding.pop(sequence).cancel()
        for sequence in dict.fromkeys(due):
            if sequence.state is State.ENCODING:
                self._encoding[sequence] = self._asides.create_task(self._encode(sequence))
        due.clear()

    def _fill_pipeline(self) -> None:
        self._work.clear()
        while len(self._in_flight) < self._scheduler.depth:
            step = self._scheduler.next_step()
            self.issue_copies()
            self._tend_encodings()
            self._notify(step.admitted + step.parked)
            if step.admitted:
                self._stuck = None
            if not step.chunks:
                self._limit_quarantine()
                if not self._lockstep.is_awaited:
                    return
            size, outputs = StepSize.of(list(step.chunks.values())), Future[list[ChunkOutput]]()
            running = asyncio.wrap_future(outputs)
            running.add_done_callback(lambda _: self._work.set())
            self._in_flight.append((step, size, running))
            self._lockstep.propose(size, partial(self._start, step, outputs))

    def _start(self, step: Step, outputs: Future[list[ChunkOutput]], padded: StepSize) -> None:
        runner, chunks = self._engine.runner, list(step.chunks.values())
        profiled = self.capture.pick(step) if self.capture else None
        if self.capture and self.capture.is_complete:
            self.capture = None
        recording = self._recorder.step(padded, profiled)

        def launch() -> None:
            with recording:
                wait = self._engine.launch(step, padded)
            if runner.device.is_gpu:  # this thread is then free to launch the next step
                self._waiter.submit(finish, wait).add_done_callback(report_failure)
            else:
                finish(wait)

        def finish(wait: Callable[[], list[ChunkOutput]]) -> None:
            outputs.set_result(wait())

        def report_failure(work: Future[None]) -> None:
            if (error := work.exception()) and not outputs.done():
                outputs.set_exception(error)

        self._followers.run(chunks, padded, profiled)
        self._engine.compute.submit(launch).add_done_callback(report_failure)

    def _limit_quarantine(self) -> None:
        """It lasts as long as an owner stays stopped, and the whole queue waits behind it."""
        stuck, loop = self._scheduler.stuck, asyncio.get_running_loop()
        if stuck is None or any(step.chunks for step, *_ in self._in_flight):
            self._stuck = None
            return
        if self._stuck is None or self._stuck[0] is not stuck:
            self._stuck = stuck, loop.time() + self._quarantine_timeout
            loop.call_later(self._quarantine_timeout + _TIMER_SLACK_SECONDS, self.wake)
        elif loop.time() >= self._stuck[1]:
            problem = "the KV pool is held by reads from a stalled worker"
            stuck.output.error = UnavailableError(problem)
            self._scheduler.release(stuck)
            self.wake()
            self._notify([stuck])

    def _notify(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            if handle := self._handles.get(sequence):
                handle.notify()
