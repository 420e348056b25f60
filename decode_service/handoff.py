"""Obtains a sequence's state from a prefill worker."""

from splitserve.common.base.errors import HandoffError
from splitserve.common.base.spans import Span
from splitserve.common.engine.engine import give
from splitserve.common.engine.loop import EngineLoop
from splitserve.common.scheduler.sequence import Sequence
from splitserve.common.telemetry.scope import span
from splitserve.common.transfer.pull import Pull, Puller
from splitserve.protos.v1.decode_pb2 import DecodeRequest
from splitserve.protos.v1.inference_pb2 import Route
from splitserve.protos.v1.prefill_pb2 import Open
from splitserve.protos.v1.prefill_pb2_grpc import PrefillStub

_FIRST = -(2**31)  # as a priority


async def hand_off(
    loop: EngineLoop,
    puller: Puller,
    sequence: Sequence,
    request: DecodeRequest,
    address: str,
    route: Route,
) -> None:
    """Fills a receiving sequence's blocks, draws its next token, and records the route.

    Returns once the owner has confirmed its lease. Otherwise raises `HandoffError`.
    """
    length, scores_only = len(sequence.tokens), not request.sampling.max_tokens
    opening = Open(
        request_id=request.request_id,
        first_missing=length * scores_only,
        checkpoint=sequence.wanted_checkpoint,
        lender=request.lender,
        priority=_FIRST if sequence.resumed else request.priority,
        prompt_logprobs=sequence.scoring if sequence.is_scoring or scores_only else None,
    )
    async with puller.open(sequence, address, lambda c: PrefillStub(c).Prefill, opening) as pull:
        route.prefill_worker, route.prefill_dp_rank = pull.lease.owner_id, pull.lease.dp_rank
        if scores_only:
            await pull.remaining_scores()
        else:
            await _receive(loop, sequence, pull, route)
    if scores_only:
        sequence.cached_tokens = 0
        give(sequence.drawers, [])
        loop.engine.scheduler.release(sequence)
    else:
        loop.engine.scheduler.complete_handoff(sequence, length, pull.exact)


async def _receive(loop: EngineLoop, sequence: Sequence, pull: Pull, route: Route) -> None:
    start, length = sequence.computed, len(sequence.tokens)
    while start < length:
        pages = await pull.next_pages(up_to=length)
        pull.start(Span(start, pages.stop), pages, is_last=pages.stop == length)
        start, route.transferred_bytes = pages.stop, pull.total_bytes
    if len(pages.logits) != 4 * loop.engine.limits.vocab_size:
        raise HandoffError(f"the owner sent {len(pages.logits)} bytes of logits")
    if sequence.is_scoring:
        raise HandoffError("the owner did not score the prompt")

    sequence.cached_tokens = min(pages.cached_tokens, length)
    sequence.borrowed_tokens = min(pages.borrowed_tokens, length)
    route.transport = pull.transport
    route.timings.prefill_queue_ms, route.timings.compute_ms = pages.queue_ms, pages.compute_ms
    # The logits came in the message, so the first token need not wait for the reads.
    with span("decode.draw"):
        await loop.draw(sequence, pages.logits)
    await pull.finish()
    route.transport = pull.transport  # it may have fallen back
    route.timings.transfer_ms = 1000 * pull.seconds
