"""Keeps an owner's GPU memory mapped into its readers for as long as the owner has it.

A GPU's memory is not freed while another process has it mapped, and UCX's cache of mappings never
lets go. So that cache is off, and a reader holds a mapping itself. The driver counts references,
which makes UCX's opening and closing of the same handle for each copy a matter of counting.

A stream stands for the mapping. It ends when the owner dies, or recalls its memory to suspend.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field

import grpc

from splitserve.common.base.errors import HandoffError
from splitserve.common.base.tasks import mark_error_as_seen, to_the_end
from splitserve.common.device import machine
from splitserve.common.device.device import Device
from splitserve.common.transfer.transport import Source, owner_of
from splitserve.protos.v1.transfer_pb2 import MapRequest, MapResponse
from splitserve.protos.v1.transfer_pb2_grpc import TransferStub

logger = logging.getLogger(__name__)


class MemoryUsers:
    """The owner's side: the readers that have its memory mapped, and the copies out of it."""

    def __init__(self) -> None:
        self._count = 0
        self._unused = asyncio.Event()
        self._unused.set()
        self._recall = asyncio.Event()

    @contextlib.contextmanager
    def using(self) -> Iterator[asyncio.Event]:
        """The event is set when the block should end."""
        self._count += 1
        self._unused.clear()
        try:
            yield self._recall
        finally:
            self._count -= 1
            if not self._count:
                self._unused.set()

    async def recall(self, seconds: float) -> None:
        """Before the memory is freed, and with no lease left under which a new use could begin."""
        self._recall.set()
        self._recall = asyncio.Event()
        try:
            await asyncio.wait_for(self._unused.wait(), seconds)
        except TimeoutError:
            logger.warning(
                "%d readers still have the cache mapped. It is freed when they let go", self._count
            )


@dataclass(frozen=True, slots=True)
class _Mapping:
    task: asyncio.Task[None]  # it lasts as long as the mapping does
    made: asyncio.Future[None]
    ending: asyncio.Event


async def _nothing(_: object) -> None:
    pass


@dataclass(slots=True)
class Mappings:
    """The reader's side. A CPU maps nothing, and asks no owner."""

    _device: Device
    before_mapping: Callable[[Source], Awaitable[None]] = _nothing
    before_unmapping: Callable[[str], Awaitable[None]] = _nothing
    _held: dict[tuple[str, int], _Mapping] = field(default_factory=dict)

    async def keep(self, source: Source) -> None:
        """Comes before each read. Only the first from a rank waits."""
        key = owner_of(source.lease), source.rank
        while self._device.is_gpu:
            if (mapping := self._held.get(key)) is None or mapping.task.done():
                made, ending = asyncio.get_running_loop().create_future(), asyncio.Event()
                task = asyncio.create_task(self._hold(source, made, ending))
                mapping = _Mapping(task, made, ending)
                mapping.task.add_done_callback(mark_error_as_seen)
                self._held[key] = mapping
            if mapping.ending.is_set():
                await asyncio.wait([mapping.task])
                continue
            if not mapping.made.done():
                await asyncio.wait([mapping.made, mapping.task], return_when="FIRST_COMPLETED")
            if mapping.made.done():
                return
            if not mapping.task.cancelled():  # if it was, the owner was forgotten meanwhile
                mapping.task.result()

    def forget(self, owner_id: str) -> None:
        for key in [key for key in self._held if key[0] == owner_id]:
            self._held.pop(key).task.cancel()

    async def _hold(
        self, source: Source, made: asyncio.Future[None], ending: asyncio.Event
    ) -> None:
        async with contextlib.AsyncExitStack() as stack:
            try:
                call = TransferStub(source.channel).Map(MapRequest(lease_id=source.lease.id))
                stack.callback(call.cancel)  # last, as it tells the owner that we have let go
                if not isinstance(offer := await call.read(), MapResponse):
                    raise HandoffError("the owner offered no memory to map")
                if offer.ipc_handle and offer.machine_id == machine.machine_id():
                    await stack.enter_async_context(self._mapped(source, offer.ipc_handle))
                stack.callback(ending.set)  # before the unmapping
                made.set_result(None)
                await call.read()
            except grpc.aio.AioRpcError as error:
                raise HandoffError(f"the owner's memory is not mapped: {error.details()}") from None
            except grpc.aio.UsageError:
                raise HandoffError("the channel to the owner is closed") from None

    @contextlib.asynccontextmanager
    async def _mapped(self, source: Source, handle: bytes) -> AsyncIterator[None]:
        await self.before_mapping(source)
        held = contextlib.ExitStack()
        try:
            await to_the_end(asyncio.to_thread(held.enter_context, self._device.mapped(handle)))
            yield
        finally:
            await to_the_end(self._unmap(owner_of(source.lease), held))

    async def _unmap(self, owner_id: str, held: contextlib.ExitStack) -> None:
        await self.before_unmapping(owner_id)
        await asyncio.to_thread(held.close)
