"""The prefill service: computes a prompt, and lends its blocks for as long as the stream lasts."""

import logging
from functools import partial

from splitserve.common.engine.sequence import Sequence
from splitserve.common.errors import HandoffError, InvalidRequestError
from splitserve.common.rpc.channels import AddService
from splitserve.common.rpc.messages import credentials_from_proto
from splitserve.common.rpc.status import Context, errors_as_status
from splitserve.common.transfer.link import Link
from splitserve.common.worker.export import export
from splitserve.common.worker.worker import Worker
from splitserve.protos.v1.prefill_pb2 import Heartbeat, Open, PrefillResponse
from splitserve.protos.v1.prefill_pb2_grpc import PrefillServicer, add_PrefillServicer_to_server

logger = logging.getLogger(__name__)


class PrefillService(PrefillServicer):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def Prefill(self, requests: object, context: Context) -> None:  # type: ignore[override]
        worker = self._worker
        link = Link(context, PrefillResponse(heartbeat=Heartbeat()), worker.settings.peer_timeout)
        async with errors_as_status(context), link.alive():
            request: Open = await link.receive("open")
            version = self._shake_hands(request)
            if request.first_missing >= len(request.prompt_token_ids):
                raise InvalidRequestError("first_missing", "must lie inside the prompt")
            logger.debug("Prefilling %r", request.request_id)
            sequence = Sequence(
                list(request.prompt_token_ids), sampling=None, wanted_checkpoint=request.checkpoint
            )
            with worker.loop.scheduled(sequence) as until, worker.lease(version) as lease:
                await export(worker, link, lease, sequence, until, request.first_missing)

    def _shake_hands(self, request: Open) -> int:
        theirs = credentials_from_proto(request.versions, request.fingerprint, request.identity)
        try:
            return self._worker.credentials.agree(theirs)
        except HandoffError as error:
            refusal = f"{self._worker.id} cannot serve its reader, as {error}"
            logger.warning("%s", refusal)
            raise HandoffError(refusal) from None


def services(worker: Worker) -> dict[str, AddService]:
    return {"splitserve.v1.Prefill": partial(add_PrefillServicer_to_server, PrefillService(worker))}
