"""The prefill service: computes a prompt, and lends its blocks for as long as the stream lasts."""

import logging
from collections.abc import Callable
from functools import partial

from splitserve.common.engine.sequence import Sequence
from splitserve.common.errors import HandoffError, InvalidRequestError
from splitserve.common.rpc.addresses import Endpoints
from splitserve.common.rpc.status import Context, errors_as_status
from splitserve.common.settings import WorkerSettings
from splitserve.common.transfer.export import export
from splitserve.common.transfer.link import Link
from splitserve.common.worker.server import serve_worker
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
            self._check(request)
            logger.debug("Prefilling %r", request.request_id)
            sequence = Sequence(list(request.prompt_token_ids), sampling=None)
            with worker.loop.scheduled(sequence) as until, worker.leases.grant(sequence) as lease:
                await link.send(PrefillResponse(lease=worker.describe_lease(lease)))
                block_size = worker.settings.block_size
                await export(link, sequence, until, request.first_missing, block_size)

    def _check(self, request: Open) -> None:
        if request.fingerprint != self._worker.loop.engine.fingerprint:
            raise HandoffError(f"{self._worker.id} has another model's config or weights")
        if request.first_missing >= len(request.prompt_token_ids):
            raise InvalidRequestError("first_missing", "must lie inside the prompt")


async def serve(settings: WorkerSettings, on_ready: Callable[[Endpoints], None]) -> None:
    worker = await Worker.load("prefill", settings)
    add = partial(add_PrefillServicer_to_server, PrefillService(worker))
    await serve_worker(worker, {"splitserve.v1.Prefill": add}, on_ready)
