"""Lets other workers borrow from a replica's prefix cache, and routers follow it."""

from collections.abc import AsyncIterator

from splitserve.common.base.errors import HandoffError, InvalidRequestError
from splitserve.common.base.spans import Span
from splitserve.common.cache.keys import event_hash, is_public
from splitserve.common.cache.pool import BlockPool
from splitserve.common.engine.loop import EngineLoop
from splitserve.common.rpc.status import Context, errors_as_status
from splitserve.common.scheduler.sequence import Sequence
from splitserve.common.transfer.export import Exporter
from splitserve.common.worker.event_log import EventLog
from splitserve.protos.v1.cache_pb2 import (
    SnapshotRequest,
    SnapshotResponse,
    WatchRequest,
    WatchResponse,
)
from splitserve.protos.v1.cache_pb2_grpc import CacheServicer
from splitserve.protos.v1.prefill_pb2 import Pages

_KEYS_PER_MESSAGE = 8192


class CacheService(CacheServicer):
    def __init__(
        self, worker_id: str, loop: EngineLoop, exporter: Exporter, events: EventLog
    ) -> None:
        self._worker_id = worker_id
        self._loop = loop
        self._exporter = exporter
        self._events = events

    async def Lend(self, requests: object, context: Context) -> None:  # type: ignore[override]
        async with self._exporter.open(context) as export:
            request = export.request
            sequence = Sequence(
                list(request.prompt_token_ids),
                None,
                namespace=self._loop.engine.namespace(request.cache_salt),
            )
            sequence.parked_at = (len(sequence.tokens) - 1) * request.resumed
            with self._loop.lending(sequence, request.first_missing) as loan:
                if loan is None:
                    raise HandoffError(f"{self._worker_id} can lend no more than its reader has")
                pages = Pages(stop=loan.stop, blocks=loan.blocks, slots=loan.slots)
                pages.lossy, pages.drafter_stop = not loan.exact, loan.drafter_stop
                await export.announce(pages)
                await export.confirm()

    async def Snapshot(
        self, request: SnapshotRequest, context: Context
    ) -> AsyncIterator[SnapshotResponse]:
        scheduler = self._loop.engine.scheduler
        self._events.flush()
        next_event, blocks = self._events.next_number, _public_keys(scheduler.pool)
        checkpoints = _public_keys(scheduler.states.pool) if scheduler.states else []
        for part in Span(0, max(1, len(blocks), len(checkpoints))).pieces(_KEYS_PER_MESSAGE):
            yield SnapshotResponse(
                worker_id=self._worker_id,
                next_event=next_event,
                blocks=map(event_hash, blocks[part.start : part.stop]),
                checkpoints=map(event_hash, checkpoints[part.start : part.stop]),
            )

    async def Watch(self, request: WatchRequest, context: Context) -> AsyncIterator[WatchResponse]:
        async with errors_as_status(context):
            if request.worker_id != self._worker_id:
                raise InvalidRequestError("worker_id", "is not that of the worker at this address")
        async for first, batches in self._events.follow(request.next_event):
            yield WatchResponse(first_event=first, batches=batches)


def _public_keys(pool: BlockPool) -> list[bytes]:
    return list(filter(is_public, pool.findable()))
