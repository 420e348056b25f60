"""Every request passes through it, so that a replica can be emptied and kept empty."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from splitserve.common.base.errors import AbortedError, RecalledError, RequestError


class Gate:
    def __init__(self) -> None:
        self._inside: dict[asyncio.Timeout, type[RequestError] | None] = {}  # and how each must end
        self._is_finishing = False
        self._open, self._empty = asyncio.Event(), asyncio.Event()
        self._open.set()
        self._empty.set()

    @contextlib.asynccontextmanager
    async def passing(self, is_resumed: bool = False) -> AsyncIterator[None]:
        """`close` interrupts the block. Until it does, requests may still fail over to here."""
        if not (self._open.is_set() or (is_resumed and self._is_finishing)):
            raise RecalledError
        error = None
        try:
            async with asyncio.timeout(None) as limit:
                self._inside[limit] = None
                self._empty.clear()
                try:
                    yield
                finally:
                    error = self._inside.pop(limit)
                    if not self._inside:
                        self._empty.set()
        except TimeoutError:
            if error is None:
                raise
            raise error from None

    async def close(self, patience: float, aborts: bool) -> None:
        """Returns once it is empty. Requests that outlast the `patience` end, or go back."""
        self._open.clear()
        self._is_finishing = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self._empty.wait()
        self._is_finishing = False
        for limit in self._inside:
            self._inside[limit] = AbortedError if aborts else RecalledError
            limit.reschedule(0)
        await self._empty.wait()

    def open(self) -> None:
        self._open.set()

    async def opened(self) -> None:
        await self._open.wait()
