"""The owner's side of a lease: announces a sequence's blocks as they are computed."""

from splitserve.common.cache.layout import Span, blocks_covering
from splitserve.common.engine.loop import Until
from splitserve.common.engine.sequence import Sequence
from splitserve.common.transfer.link import Link
from splitserve.protos.v1.prefill_pb2 import Confirmed, Pages, PrefillResponse


async def export(
    link: Link[PrefillResponse], sequence: Sequence, until: Until, start: int, block_size: int
) -> None:
    """Returns once the reader has everything from `start` on, and has been told that it holds."""
    length = len(sequence.tokens)

    def readable() -> int:
        """Whole blocks, until the last: no block is read while it is being written."""
        computed = sequence.computed
        return computed if computed == length else computed - computed % block_size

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
            cached_tokens=sequence.cached_tokens or 0,
        )
        await link.send(PrefillResponse(pages=pages))
        announced = tokens.stop
    await link.receive("read_complete")
    await link.send(PrefillResponse(confirmed=Confirmed()))
