"""The one thread on which a rank's steps and copies run, in the order of their submission."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from splitserve.common.cache.pool import Copy
from splitserve.common.cache.storage import Storage

T = TypeVar("T")


class ComputeThread:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._thread = ThreadPoolExecutor(1, "compute", storage.device.activate)
        self._copying: Future[Callable[[], None]] | None = None
        self._failure: Exception | None = None

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """After one piece of work has failed, the cache is not to be trusted, so all later do."""
        return self._thread.submit(self._run, work)

    def copy(self, copies: list[Copy]) -> None:
        def work() -> Callable[[], None]:
            self._storage.copy(copies)
            return self._storage.device.fence()

        self._copying = self.submit(work)

    async def copied(self) -> None:
        """Steps follow the copies by themselves, but a transfer must wait for them."""
        if (copying := self._copying) is not None:
            fence = await asyncio.shield(asyncio.wrap_future(copying))
            if self._storage.device.is_gpu:
                await asyncio.to_thread(fence)
            if self._copying is copying:
                self._copying = None

    def _run(self, work: Callable[[], T]) -> T:
        if self._failure is not None:
            raise self._failure
        try:
            return work()
        except Exception as error:
            self._failure = error
            raise
