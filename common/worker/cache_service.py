"""Lets other workers borrow from a replica's prefix cache, and routers follow it."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import NamedTuple

from splitserve.common.base.errors import HandoffError, InvalidRequestError
from splitserve.common.base.spans import Span
from splitserve.common.cache.keys import event_hash
from splitserve.common.engine.loop import EngineLoop
from splitserve.common.rpc.status import Context, errors_as_status
from splitserve.common.transfer.export import Exporter
from splitserve.common.worker.event_log import EventLog
from splitserve.protos.v1.cache_pb2 import (
    BlockHashes,
    SnapshotRequest,
    SnapshotResponse,
    WatchRequest,
    WatchResponse,
)
from splitserve.protos.v1.cache_pb2_grpc import CacheServicer
from splitserve.protos.v1.prefill_pb2 import Announcement

_KEYS_PER_MESSAGE = 8192


class Followed(NamedTuple):
    """A cache, as routers follow it."""

    events: EventLog
    cached_keys: Callable[[], list[list[bytes]]]


@dataclass(frozen=True)
class CacheService(CacheServicer):
    _worker_id: str
    _loop: EngineLoop
    _exporter: Exporter
    _memory: Followed
    _disk: Followed | None

    async def Lend(self, requests: object, context: Context) -> None:  # type: ignore[override]
        async with self._exporter.open(context) as export:
            with self._loop.lend(export.request) as loan:
                if loan is None:
                    raise HandoffError(f"{self._worker_id} can lend no more than its reader has")
                await export.announce(loan, Announcement())
                await export.confirm()

    async def Snapshot(
        self, request: SnapshotRequest, context: Context
    ) -> AsyncIterator[SnapshotResponse]:
        async with errors_as_status(context):
            events, cached_keys = self._followed(request.disk)
        events.flush()
        next_event, groups = events.next_number, cached_keys()
        for part in Span(0, max(1, *map(len, groups))).pieces(_KEYS_PER_MESSAGE):
            some = (BlockHashes(hashes=map(event_hash, k[part.start : part.stop])) for k in groups)
            yield SnapshotResponse(worker_id=self._worker_id, next_event=next_event, groups=some)

    async def Watch(self, request: WatchRequest, context: Context) -> AsyncIterator[WatchResponse]:
        async with errors_as_status(context):
            if request.worker_id != self._worker_id:
                raise InvalidRequestError("worker_id", "is not that of the worker at this address")
            events, _ = self._followed(request.disk)
        async for first, batches in events.follow(request.next_event):
            yield WatchResponse(first_event=first, batches=batches)

    def _followed(self, is_disk: bool) -> Followed:
        if (cache := self._disk if is_disk else self._memory) is None:
            raise InvalidRequestError("disk", "the worker has no --disk-cache")
        return cache
