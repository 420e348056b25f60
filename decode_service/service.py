"""The decode service.

A request waits here until it has blocks for its prompt, so a prefill worker never computes what
nobody can take. It then has its prompt handed over, or computes it, and streams tokens.
"""

import logging
from functools import partial

from splitserve.common.engine.sequence import Sequence, State
from splitserve.common.errors import HandoffError
from splitserve.common.rpc.channels import AddService
from splitserve.common.rpc.messages import sampling_from_proto
from splitserve.common.rpc.status import Context, errors_as_status
from splitserve.common.tasks import alongside
from splitserve.common.worker.borrow import borrow_prefix
from splitserve.common.worker.worker import Worker
from splitserve.decode_service.handoff import hand_off
from splitserve.decode_service.reply import Reply
from splitserve.protos.v1.decode_pb2 import DecodeRequest
from splitserve.protos.v1.decode_pb2_grpc import DecodeServicer, add_DecodeServicer_to_server

logger = logging.getLogger(__name__)


class DecodeService(DecodeServicer):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def Decode(self, request: DecodeRequest, context: Context) -> None:  # type: ignore[override]
        async with errors_as_status(context):
            sequence = Sequence(
                list(request.prompt_token_ids),
                sampling_from_proto(request.sampling),
                lendable=request.lender.tokens,
                cache_salt=request.cache_salt,
                priority=request.priority,
            )
            if request.prefill.address:
                sequence.handoff = "always" if request.prefill.always else "unless_cached"
            reply = Reply(context, sequence, self._worker.id, self._worker.dp_rank)
            with self._worker.loop.scheduled(sequence) as until:
                await until(lambda: sequence.state is not State.WAITING)
                reply.mark_admitted()
                if sequence.state is State.BORROWING:
                    lender = request.lender.address
                    await borrow_prefix(self._worker, sequence, lender, request.request_id)
                # In its own task, so that its failure never interrupts a write to the router.
                receiving = sequence.state is State.RECEIVING
                work = [self._receive_prompt(request, sequence, reply)] if receiving else []
                async with alongside(*work):
                    while not reply.ended:
                        await until(reply.has_news)
                        await reply.flush()

    async def _receive_prompt(
        self, request: DecodeRequest, sequence: Sequence, reply: Reply
    ) -> None:
        loop, address = self._worker.loop, request.prefill.address
        try:
            await hand_off(self._worker, sequence, request, reply.route)
        except HandoffError as error:
            logger.warning(
                "Prefilling %r here, as the handoff from %r failed: %s",
                request.request_id,
                address,
                error,
            )
            reply.mark_prefilled_locally()
            loop.engine.scheduler.abandon_handoff(sequence)
        loop.wake(sequence)


def services(worker: Worker) -> dict[str, AddService]:
    return {"splitserve.v1.Decode": partial(add_DecodeServicer_to_server, DecodeService(worker))}
