"""What an operator can change in a running worker: its role, and whether it drains or sleeps.

A worker that is leaving, by a drain or for the prefill role, refuses nothing. It asks the routers
to move its requests, and goes on with those for which they find no other place.
"""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from splitserve.common.base.addresses import is_loopback
from splitserve.common.base.errors import HandoffError, InvalidRequestError, UnavailableError
from splitserve.common.base.tasks import to_the_end
from splitserve.common.disk.tier import DiskTier
from splitserve.common.engine.loop import EngineLoop
from splitserve.common.wire.messages import role_from_proto
from splitserve.common.worker.commands import Control
from splitserve.common.worker.rank import Rank
from splitserve.common.worker.replica import Replica
from splitserve.protos.v1.worker_pb2 import (
    PHASE_DRAINING,
    PHASE_SUSPENDED,
    PHASE_UNSPECIFIED,
    ControlRequest,
    Phase,
)

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_NOTICE_SECONDS = 3  # routers ask every second or two
_LAST_WRITES_SECONDS = 5


class Lifecycle:
    """Each replica has one, and that of replica 0 directs them all."""

    def __init__(
        self, leader: Rank, replica: Replica, loop: EngineLoop, disk: DiskTier | None
    ) -> None:
        self.role = leader.role
        self._rank = leader
        self._replica = replica
        self._loop = loop
        self._disk = disk
        self._has_memory = True
        self._draining = asyncio.Event()
        self._one_change_at_a_time = asyncio.Lock()
        self._generations: set[Callable[[], None]] = set()
        self._fault: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def is_suspended(self) -> bool:
        return self._replica.is_suspended

    @property
    def phase(self) -> Phase.ValueType:
        if self.is_suspended:
            return PHASE_SUSPENDED
        return PHASE_DRAINING if self._draining.is_set() else PHASE_UNSPECIFIED

    @property
    def is_leaving(self) -> bool:
        return self._draining.is_set() or self.role != "decode"

    @contextmanager
    def generating(self, on_leaving: Callable[[], None]) -> Iterator[None]:
        """A drain waits for the end of the block."""
        self._generations.add(on_leaving)
        try:
            yield
        finally:
            self._generations.remove(on_leaving)

    def ask_to_drain(self) -> None:
        self._draining.set()

    async def drain_requested(self) -> None:
        await self._draining.wait()

    async def drain(self) -> None:
        """For replica 0. Returns when no replica has work left, or the time is up."""
        logger.info("%s is draining", self._rank.worker_id)
        await self._apply_everywhere(ControlRequest(drain=True))

    async def raise_faults(self) -> None:
        """Ranks that disagree about their memory cannot go on."""
        await self._fault

    async def control(self, request: ControlRequest) -> None:
        """For replica 0. A change that has begun is seen through, whoever still waits for it."""
        if (action := request.WhichOneof("action")) is None:
            raise InvalidRequestError("action", "must be set")
        if action == "drain":
            self.ask_to_drain()
        else:
            async with self._one_change_at_a_time:
                await to_the_end(self._change(request))

    async def apply(self, request: ControlRequest) -> None:
        """To this replica alone."""
        match request.WhichOneof("action"):
            case "drain":
                await self._drain()
            case "role":
                self.role = role_from_proto(request.role)
                self._tell_generations()
            case "suspend":
                await self._suspend()
            case "resume":
                await self._resume()
            case "reset_prefix_cache":
                self._loop.clear_cache()
                if self._disk:
                    self._disk.clear()

    async def _change(self, request: ControlRequest) -> None:
        if self._draining.is_set() and not request.resume:
            raise UnavailableError(f"{self._rank.worker_id} is draining")
        try:
            await self._apply_everywhere(request)
        except HandoffError as error:
            await self._apply_everywhere(ControlRequest(resume=True))
            raise UnavailableError(f"{self._rank.worker_id} was not suspended: {error}") from None
        state = "suspended" if self.is_suspended else f"a {self.role} worker"
        state += " with an empty cache" * request.reset_prefix_cache
        logger.info("%s is now %s", self._rank.worker_id, state)

    async def _apply_everywhere(self, request: ControlRequest) -> None:
        """Every replica has got as far as it can, even if one has failed."""
        command = Control(request.SerializeToString())
        others = (self._rank.channel.call(rank, command, None) for rank in self._rank.leaders[1:])
        for error in await asyncio.gather(self.apply(request), *others, return_exceptions=True):
            if error is not None:
                raise error

    async def _drain(self) -> None:
        self._draining.set()
        self._tell_generations()
        if not is_loopback(self._rank.host):
            # A container's address goes with it, and a call to it then hangs rather than fails.
            await asyncio.sleep(_NOTICE_SECONDS)
        if not await self._wait_for(lambda: not (self._generations or self._rank.leases)):
            logger.warning(
                "Leaving %d requests to fail over, as --drain-timeout has passed",
                len(self._generations) + len(self._rank.leases),
            )
        elif disk := self._disk:
            await self._wait_for(lambda: not disk.is_writing, _LAST_WRITES_SECONDS)

    async def _suspend(self) -> None:
        self._replica.is_suspended = True  # so it grants no new lease
        if not await self._wait_for(lambda: not self._rank.leases):
            raise HandoffError("its leases outlasted --drain-timeout")
        self._loop.set_suspended(True)
        if not await self._wait_for(lambda: not any(p.held for p in self._loop.stats().pools)):
            raise HandoffError("its reads outlasted --drain-timeout")
        if self._has_memory:
            self._loop.evict_all()
            await self._change_memory(self._replica.release_memory)

    async def _resume(self) -> None:
        if not self._has_memory:
            await self._change_memory(self._replica.restore_memory)
        self._replica.is_suspended = False
        self._loop.set_suspended(False)

    async def _change_memory(self, change: Callable[[], Awaitable[None]]) -> None:
        try:
            await change()
        except Exception as error:
            self._fault.set_exception(error)
            raise
        self._has_memory = not self._has_memory

    def _tell_generations(self) -> None:
        for on_leaving in self._generations:
            on_leaving()

    async def _wait_for(self, condition: Callable[[], bool], most: float = math.inf) -> bool:
        clock = asyncio.get_running_loop().time
        deadline = clock() + min(most, self._rank.settings.drain_timeout)
        while not condition() and clock() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        return condition()
