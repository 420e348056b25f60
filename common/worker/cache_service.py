"""Lets other workers borrow from a replica's prefix cache, and routers list it."""

from collections.abc import AsyncIterator

from splitserve.common.cache.keys import event_hash, is_public
from splitserve.common.cache.pool import BlockPool
from splitserve.common.engine.sequence import Sequence
from splitserve.common.errors import HandoffError
from splitserve.common.rpc.status import Context
from splitserve.common.spans import Span
from splitserve.common.worker.export import exporting
from splitserve.common.worker.publisher import Publisher
from splitserve.common.worker.worker import Worker
from splitserve.protos.v1.cache_pb2 import SnapshotRequest, SnapshotResponse
from splitserve.protos.v1.cache_pb2_grpc import CacheServicer
from splitserve.protos.v1.prefill_pb2 import Pages

_KEYS_PER_MESSAGE = 8192


class CacheService(CacheServicer):
    def __init__(self, worker: Worker, publisher: Publisher) -> None:
        self._worker = worker
        self._publisher = publisher

    async def Lend(self, requests: object, context: Context) -> None:  # type: ignore[override]
        worker = self._worker
        async with exporting(worker, context) as export:
            request = export.request
            sequence = Sequence(list(request.prompt_token_ids), None, cache_salt=request.cache_salt)
            sequence.parked_at = (len(sequence.tokens) - 1) * request.resumed
            with worker.loop.lending(sequence, request.first_missing) as loan:
                if loan is None:
                    raise HandoffError(f"{worker.id} can lend no more than its reader has")
                pages = Pages(stop=loan.stop, blocks=loan.blocks, slots=loan.slots)
                pages.lossy, pages.drafter_stop = not loan.exact, loan.drafter_stop
                await export.announce(pages)
                await export.confirm()

    async def Snapshot(
        self, request: SnapshotRequest, context: Context
    ) -> AsyncIterator[SnapshotResponse]:
        scheduler = self._worker.engine.scheduler
        self._publisher.flush()
        next_event, blocks = self._publisher.next_number, _public_keys(scheduler.pool)
        checkpoints = _public_keys(scheduler.states.pool) if scheduler.states else []
        for part in Span(0, max(1, len(blocks), len(checkpoints))).pieces(_KEYS_PER_MESSAGE):
            yield SnapshotResponse(
                worker_id=self._worker.id,
                next_event=next_event,
                blocks=map(event_hash, blocks[part.start : part.stop]),
                checkpoints=map(event_hash, checkpoints[part.start : part.stop]),
            )


def _public_keys(pool: BlockPool) -> list[bytes]:
    return list(filter(is_public, pool.findable()))
