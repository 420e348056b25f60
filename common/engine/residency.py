"""Decides which adapters a replica holds. It touches no tensor."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from splitserve.common.base.errors import InvalidRequestError, OverloadedError
from splitserve.common.base.tasks import to_the_end
from splitserve.common.checkpoint.adapter import Adapter
from splitserve.common.scheduler.request import EngineRequest


@dataclass(eq=False, slots=True)
class _Slot:
    number: int
    digest: bytes = b""
    users: int = 0
    last_used: int = 0


class Residency:
    """A request holds its adapter's slot from before it is submitted until it is released."""

    def __init__(
        self,
        slots: int,
        max_waiting: int,
        load: Callable[[Adapter, int], Awaitable[None]],
        finish_steps: Callable[[], Awaitable[None]],
    ) -> None:
        self.waiting = 0
        self._slots = [_Slot(number) for number in range(slots)]
        self._max_waiting = max_waiting
        self._load = load
        self._finish_steps = finish_steps
        self._closing: _Slot | None = None
        self._in_turn = asyncio.Lock()
        self._freed = asyncio.Event()
        self._clock = itertools.count(1)

    @property
    def digests(self) -> list[bytes]:
        return [slot.digest for slot in self._slots if slot.digest]

    def clear(self) -> None:
        """For when the ranks have new slots, and no request is open."""
        self._slots = [_Slot(slot.number) for slot in self._slots]

    @asynccontextmanager
    async def holding(self, request: EngineRequest) -> AsyncIterator[EngineRequest]:
        """Gives the request with its slot."""
        if (adapter := request.namespace.adapter) is None:
            yield request
            return
        slot = self._find(adapter) or await self._wait_for(adapter, request.resumed)
        slot.users += 1
        try:
            yield replace(request, adapter_slot=slot.number)
        finally:
            slot.users, slot.last_used = slot.users - 1, next(self._clock)
            self._freed.set()

    def _find(self, adapter: Adapter) -> _Slot | None:
        holders = (slot for slot in self._slots if slot.digest == adapter.digest)
        return next((slot for slot in holders if slot is not self._closing), None)

    async def _wait_for(self, adapter: Adapter, is_resumed: bool) -> _Slot:
        if not self._slots:
            raise InvalidRequestError("model", "an adapter needs workers with --max-loras")
        if self.waiting >= self._max_waiting and not is_resumed:
            raise OverloadedError(f"the worker is full: {self.waiting} requests await adapters")
        self.waiting += 1
        try:
            async with self._in_turn:
                if slot := self._find(adapter):
                    return slot
                slot = await self._vacate()
                # A released request may be in a step that has yet to start, and fills the cache.
                await self._finish_steps()
                await to_the_end(self._fill(slot, adapter))
                return slot
        finally:
            self.waiting -= 1

    async def _vacate(self) -> _Slot:
        """The least recently used. If all are busy, one takes no more requests, so it will end."""
        try:
            while (slot := min(self._slots, key=lambda s: (s.users, s.last_used))).users:
                self._closing = self._closing or slot
                self._freed.clear()
                await self._freed.wait()
        finally:
            self._closing = None
        slot.digest, slot.last_used = b"", 0
        return slot

    async def _fill(self, slot: _Slot, adapter: Adapter) -> None:
        await self._load(adapter, slot.number)
        slot.digest, slot.last_used = adapter.digest, next(self._clock)
