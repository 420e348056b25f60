"""Fetches the start of a prompt from the worker that has it cached, in place of computing it."""

import logging

from splitserve.common.base.errors import HandoffError
from splitserve.common.base.spans import Span
from splitserve.common.scheduler.sequence import Sequence
from splitserve.common.telemetry.scope import span
from splitserve.common.worker.pull import pulling
from splitserve.common.worker.worker import Worker
from splitserve.protos.v1.cache_pb2_grpc import CacheStub
from splitserve.protos.v1.prefill_pb2 import Open

logger = logging.getLogger(__name__)


async def borrow_prefix(worker: Worker, sequence: Sequence, address: str, request_id: str) -> None:
    """It only saves work, so whatever goes wrong, the sequence goes on to be computed."""
    with span("transfer.borrow") as borrowing:
        await _borrow(worker, sequence, address, request_id)
        borrowing.set({"splitserve.lender": address, "splitserve.tokens": sequence.borrowed_tokens})


async def _borrow(worker: Worker, sequence: Sequence, address: str, request_id: str) -> None:
    start, scheduler = sequence.computed, worker.engine.scheduler
    request = Open(request_id=request_id, resumed=bool(sequence.generated))
    try:
        async with pulling(worker, sequence, address, lambda c: CacheStub(c).Lend, request) as pull:
            pages = await pull.next_pages(up_to=len(sequence.tokens) - 1)
            # A request that moves has been generating from those pages already.
            if not pull.exact and not request.resumed:
                raise HandoffError("its pages are less precise than ours")
            pull.start(Span(start, pages.stop), pages, is_last=True)
            await pull.finish()
    except HandoffError as error:
        logger.info("Computing all of %r, as %r lent nothing: %s", request_id, address, error)
        scheduler.abandon_handoff(sequence)
    else:
        sequence.cached_tokens, sequence.borrowed_tokens = pages.stop, pages.stop - start
        scheduler.complete_handoff(sequence, pages.stop, pull.exact)
    worker.loop.wake(sequence)
