"""What an operator can change in a running worker: its role, and whether it drains or sleeps.

A worker that is leaving, by a drain or for the prefill role, refuses nothing. It asks the routers
to move its requests, and goes on with those for which they find no other place.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager

from splitserve.common.base.addresses import is_loopback
from splitserve.common.base.errors import HandoffError, InvalidRequestError, UnavailableError
from splitserve.common.base.tasks import to_the_end, together
from splitserve.common.config.settings import Role
from splitserve.common.engine.loop import EngineLoop
from splitserve.common.parallel.channel import Channel
from splitserve.common.wire.messages import role_from_proto
from splitserve.common.worker.commands import Control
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


class Lifecycle:
    """Each replica has one, and that of replica 0 directs them all."""

    def __init__(
        self,
        role: Role,
        replica: Replica,
        loop: EngineLoop,
        channel: Channel,
        leaders: Iterable[int],
        drain_timeout: float,
    ) -> None:
        """`leaders` are the first ranks of all the worker's replicas."""
        self.role = role
        self._replica = replica
        self._loop = loop
        self._channel = channel
        self._leaders = list(leaders)
        self._drain_timeout = drain_timeout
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
        logger.info("%s is draining", self._replica.worker_id)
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

    async def _change(self, request: ControlRequest) -> None:
        if self._draining.is_set() and not request.resume:
            raise UnavailableError(f"{self._replica.worker_id} is draining")
        try:
            await self._apply_everywhere(request)
        except HandoffError as error:
            await self._apply_everywhere(ControlRequest(resume=True))
            raise UnavailableError(
                f"{self._replica.worker_id} was not suspended: {error}"
            ) from None
        state = "suspended" if self.is_suspended else f"a {self.role} worker"
        logger.info("%s is now %s", self._replica.worker_id, state)

    async def _apply_everywhere(self, request: ControlRequest) -> None:
        """Every replica has got as far as it can, even if one has failed."""

        async def on(leader: int) -> HandoffError | None:
            try:
                if leader:
                    await self._channel.call(leader, command, None)
                else:
                    await self.apply(request)
            except HandoffError as error:
                return error
            return None

        command = Control(request.SerializeToString())
        for error in await together(map(on, self._leaders)):
            if error is not None:
                raise error

    async def _drain(self) -> None:
        self._draining.set()
        self._tell_generations()
        if not is_loopback(self._replica.host):
            # A container's address goes with it, and a call to it then hangs rather than fails.
            await asyncio.sleep(_NOTICE_SECONDS)
        if not await self._wait_for(lambda: not (self._generations or self._replica.leases)):
            logger.warning(
                "Leaving %d requests to fail over, as --drain-timeout has passed",
                len(self._generations) + len(self._replica.leases),
            )

    async def _suspend(self) -> None:
        self._replica.is_suspended = True  # so it grants no new lease
        if not await self._wait_for(lambda: not self._replica.leases):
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

    async def _wait_for(self, condition: Callable[[], bool]) -> bool:
        clock = asyncio.get_running_loop().time
        deadline = clock() + self._drain_timeout
        while not condition() and clock() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        return condition()
