"""Drives an engine from asyncio.

All scheduling state lives on the event loop, so it needs no lock. Only a step's arithmetic goes
to another thread, where it runs without the GIL while the loop serves the network.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NoReturn

from splitserve.common.engine.engine import Engine
from splitserve.common.engine.scheduler import Step
from splitserve.common.engine.sequence import Sequence
from splitserve.common.engine.step import Chunk, Outcome
from splitserve.common.errors import RankError, UnavailableError

Until = Callable[[Callable[[], object]], Awaitable[None]]


class EngineLoop:
    def __init__(
        self,
        engine: Engine,
        step_timeout: float,
        quarantine_timeout: float,
        broadcast: Callable[[list[Chunk]], None] = lambda _: None,
    ) -> None:
        """`broadcast` gives each step to the other ranks."""
        self.engine = engine
        self._step_timeout = step_timeout
        self._quarantine_timeout = quarantine_timeout
        self._broadcast = broadcast
        self._compute = ThreadPoolExecutor(1, "compute")
        self._in_flight: deque[tuple[Step, asyncio.Future[list[Outcome]]]] = deque()
        self._work = asyncio.Event()
        self._watchers: dict[Sequence, asyncio.Event] = {}

    async def run(self) -> NoReturn:
        """Raises if a step fails or hangs. The process then exits, so its peers find out."""
        while True:
            self._fill_pipeline()
            if not self._in_flight:
                await self._idle()
                continue
            step, running = self._in_flight[0]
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
    def pinned(self, blocks: list[int]) -> Iterator[None]:
        try:
            with self.engine.scheduler.pool.pinned(blocks):
                yield
        finally:
            self.wake()

    def wake(self, *changed: Sequence) -> None:
        """Something may have become schedulable, or these sequences changed outside a step."""
        self._work.set()
        self._notify(changed)

    def _fill_pipeline(self) -> None:
        self._work.clear()
        while len(self._in_flight) < self.engine.scheduler.config.stages:
            step = self.engine.scheduler.next_step()
            self._notify(step.admitted)
            if not step.chunks:
                return
            chunks = list(step.chunks.values())
            self._broadcast(chunks)
            running = asyncio.wrap_future(self._compute.submit(self.engine.runner.run, chunks))
            running.add_done_callback(lambda _: self._work.set())
            self._in_flight.append((step, running))

    async def _idle(self) -> None:
        scheduler = self.engine.scheduler
        if (stuck := scheduler.stuck) is None:
            await self._work.wait()
            return
        # Quarantine lasts as long as an owner stays stopped, and the whole queue waits behind it.
        if stuck.deadline is None:
            stuck.deadline = asyncio.get_running_loop().time() + self._quarantine_timeout
        try:
            async with asyncio.timeout_at(stuck.deadline):
                await self._work.wait()
        except TimeoutError:
            stuck.error = UnavailableError("the KV pool is held by reads from a stalled worker")
            scheduler.release(stuck)
            self._notify([stuck])

    def _notify(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            if changed := self._watchers.get(sequence):
                changed.set()
