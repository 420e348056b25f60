"""Obtains a prompt's state from a prefill worker."""

from splitserve.common.engine.sequence import Sequence
from splitserve.common.errors import HandoffError
from splitserve.common.sampling.sampler import sample_exported
from splitserve.common.spans import Span
from splitserve.common.worker.pull import pulling
from splitserve.common.worker.worker import Worker
from splitserve.protos.v1.decode_pb2 import DecodeRequest
from splitserve.protos.v1.inference_pb2 import Route
from splitserve.protos.v1.prefill_pb2 import Open
from splitserve.protos.v1.prefill_pb2_grpc import PrefillStub


async def hand_off(
    worker: Worker, sequence: Sequence, request: DecodeRequest, route: Route
) -> None:
    """Fills a receiving sequence's blocks, samples its first token, and records the route.

    Returns once the owner has confirmed its lease. Otherwise raises `HandoffError`.
    """
    opening = Open(
        request_id=request.request_id,
        checkpoint=sequence.wanted_checkpoint,
        lender=request.lender,
        priority=request.priority,
    )
    address, length = request.prefill.address, sequence.prompt_length
    async with pulling(
        worker, sequence, address, lambda c: PrefillStub(c).Prefill, opening
    ) as pull:
        start = sequence.computed
        while start < length:
            pages = await pull.next_pages(up_to=length)
            pull.start(Span(start, pages.stop), pages, is_last=pages.stop == length)
            start = pages.stop

        sequence.cached_tokens = min(pages.cached_tokens, length)
        sequence.borrowed_tokens = min(pages.borrowed_tokens, length)
        route.prefill_worker = pull.lease.owner_id
        route.prefill_dp_rank = pull.lease.dp_rank
        route.transport = pull.transport
        route.transferred_bytes = pull.total_bytes
        # The logits came in the message, so the first token need not wait for the reads.
        if len(pages.logits) != 4 * worker.engine.limits.vocab_size:
            raise HandoffError(f"the owner sent {len(pages.logits)} bytes of logits")
        assert sequence.sampling is not None
        ops, device = worker.engine.ops, worker.engine.storage.device
        sequence.append(sample_exported(ops, device, pages.logits, sequence.sampling, length))
        worker.loop.wake(sequence)
        await pull.finish()
        route.transport = pull.transport  # it may have fallen back
        route.timings.transfer_ms = 1000 * pull.seconds
    worker.engine.scheduler.complete_handoff(sequence, length, pull.exact)
