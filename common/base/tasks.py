"""Background work that cannot outlive its owner or fail unseen."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

T = TypeVar("T")


@asynccontextmanager
async def alongside(*work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Runs the work while the block lasts. An error in it interrupts the block."""
    async with task_group() as group:
        tasks = [group.create_task(coroutine) for coroutine in work]
        yield
        for task in tasks:
            task.cancel()


async def together(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """An error cancels the rest of the work, and is raised once all of it has ended."""
    async with task_group() as group:
        tasks = [group.create_task(coroutine) for coroutine in work]
    return [task.result() for task in tasks]


async def to_the_end(work: Awaitable[T], on_cancel: Callable[[], object] = lambda: None) -> T:
    """For work that cannot be interrupted. A cancellation takes effect when it is over."""
    future, cancellation = asyncio.ensure_future(work), None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = error
            on_cancel()
    if cancellation is not None:
        mark_error_as_seen(future)
        raise cancellation
    return future.result()


class Watchdog:
    """Limits each stretch that is spent `with` it, at a tenth of the cost of a timer for each."""

    def __init__(self, seconds: float, limit: asyncio.Timeout) -> None:
        self._seconds = seconds
        self._limit = limit
        self._since: float | None = None
        self._timer = asyncio.get_running_loop().call_later(seconds, self._check)

    @classmethod
    @asynccontextmanager
    async def of(cls, seconds: float) -> AsyncIterator["Watchdog"]:
        """The block ends in `TimeoutError` if a stretch lasts that long."""
        async with asyncio.timeout(None) as limit:
            watchdog = cls(seconds, limit)
            try:
                yield watchdog
            finally:
                watchdog._timer.cancel()

    def __enter__(self) -> None:
        self._since = time.monotonic()

    def __exit__(self, *error: object) -> None:
        self._since = None

    def _check(self) -> None:
        left = self._seconds - (0 if self._since is None else time.monotonic() - self._since)
        if left > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._check)
        else:
            self._limit.reschedule(0)


def mark_error_as_seen(future: asyncio.Future[Any]) -> None:
    if not future.cancelled():
        future.exception()


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Raises the first error itself, and not a group of them."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as errors:
        first: Exception = errors
        while isinstance(first, ExceptionGroup):
            first = first.exceptions[0]
        raise first from None
