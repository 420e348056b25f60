"""Lets other workers borrow from a replica's prefix cache, and routers list it."""

from collections.abc import AsyncIterator

from splitserve.common.cache.keys import event_hash
from splitserve.common.cache.layout import blocks_covering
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
        worker, size = self._worker, self._worker.settings.block_size
        async with exporting(worker, context) as export:
            request = export.request
            prompt = list(request.prompt_token_ids)
            blocks, slots = worker.engine.scheduler.cached_prefix(prompt, request.cache_salt)
            if not (tokens := Span(request.first_missing, len(blocks) * size)):
                raise HandoffError(f"{worker.id} has no more of the prompt than its reader")
            blocks = blocks[blocks_covering(tokens, size)]
            with worker.loop.pinned(blocks, slots):
                await export.announce(Pages(stop=tokens.stop, blocks=blocks, slots=slots))
                await export.confirm()

    async def Snapshot(
        self, request: SnapshotRequest, context: Context
    ) -> AsyncIterator[SnapshotResponse]:
        scheduler = self._worker.engine.scheduler
        self._publisher.flush()
        next_event, blocks = self._publisher.next_number, scheduler.pool.findable()
        checkpoints = scheduler.states.pool.findable() if scheduler.states else []
        for part in Span(0, max(1, len(blocks), len(checkpoints))).pieces(_KEYS_PER_MESSAGE):
            yield SnapshotResponse(
                worker_id=self._worker.id,
                next_event=next_event,
                blocks=map(event_hash, blocks[part.start : part.stop]),
                checkpoints=map(event_hash, checkpoints[part.start : part.stop]),
            )
