"""The owner's side of a lease: announces a sequence's blocks as they are computed."""

from splitserve.common.cache.layout import blocks_covering
from splitserve.common.engine.loop import Until
from splitserve.common.engine.sequence import Sequence
from splitserve.common.spans import Span
from splitserve.common.transfer.link import Link
from splitserve.common.worker.worker import Worker
from splitserve.protos.v1.prefill_pb2 import Confirmed, Pages, PrefillResponse
from splitserve.protos.v1.transfer_pb2 import Lease


async def export(
    worker: Worker,
    link: Link[PrefillResponse],
    lease: Lease,
    sequence: Sequence,
    until: Until,
    start: int,
) -> None:
    """Returns once the reader has everything from `start` on, and has been told that it holds."""
    length, block_size = len(sequence.tokens), worker.settings.block_size

    def readable() -> int:
        """Whole blocks, until the last: no block is read while it is being written."""
        computed = sequence.computed
        return computed if computed == length else computed - computed % block_size

    await link.send(PrefillResponse(lease=lease))
    announced = start
    while announced < length:
        await until(lambda: readable() > announced or sequence.error)  # noqa: B023
        if sequence.error:
            raise sequence.error
        tokens = Span(announced, readable())
        pages = Pages(
            stop=tokens.stop,
            blocks=sequence.blocks[blocks_covering(tokens, block_size)],
            logits=sequence.logits,
            slots=sequence.handoff_slots if tokens.stop == length else [],
            cached_tokens=sequence.cached_tokens or 0,
        )
        await worker.grant(lease, list(pages.blocks), list(pages.slots))
        await link.send(PrefillResponse(pages=pages))
        announced = tokens.stop
    await link.receive("read_complete")
    await link.send(PrefillResponse(confirmed=Confirmed()))
