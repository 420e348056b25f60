"""The prefill service: computes a prompt, and lends its blocks for as long as the stream lasts."""

import logging
from contextlib import closing
from typing import Self

from splitserve.common.engine.events import Computed, PromptScores
from splitserve.common.engine.loop import EngineLoop
from splitserve.common.rpc.status import Context
from splitserve.common.scheduler.request import EngineRequest, ExportOptions, RemoteState
from splitserve.common.telemetry.scope import Stages
from splitserve.common.transfer.export import Exporter, pages_of
from splitserve.common.transfer.pull import Puller
from splitserve.common.wire.namespace import read_namespace
from splitserve.common.worker.worker import Worker
from splitserve.protos.v1.prefill_pb2 import Open
from splitserve.protos.v1.prefill_pb2_grpc import PrefillServicer

logger = logging.getLogger(__name__)


class PrefillService(PrefillServicer):
    def __init__(self, loop: EngineLoop, exporter: Exporter, puller: Puller) -> None:
        self._loop = loop
        self._exporter = exporter
        self._puller = puller

    @classmethod
    def of(cls, worker: Worker) -> Self:
        return cls(worker.loop, worker.exporter, worker.puller)

    async def Prefill(self, requests: object, context: Context) -> None:  # type: ignore[override]
        async with self._exporter.open(context) as export:
            opening = export.request
            logger.debug("Prefilling %r", opening.request_id)
            with (
                closing(Stages("prefill.queue")) as stages,
                self._loop.submit(self._read(opening)) as handle,
            ):
                inbound = await handle.admitted()
                queue_ms = stages.begin(None)
                # Before anything is announced: if it fails, the sequence moves to other blocks.
                if inbound:
                    await self._puller.borrow(inbound, opening.lender.address, opening.request_id)
                stages.begin("prefill.compute")
                async for event in handle:
                    match event:
                        case PromptScores(scores):
                            await export.send_scores(scores)
                        case Computed(loan, logits, usage):
                            pages = pages_of(loan)
                            pages.logits, pages.cached_tokens = logits, usage.cached_tokens
                            pages.borrowed_tokens = usage.borrowed_tokens
                            if logits:
                                pages.queue_ms = queue_ms
                                pages.compute_ms = stages.begin("prefill.hold")
                            await export.announce(pages)
                await export.confirm()

    def _read(self, opening: Open) -> EngineRequest:
        scoring = opening.prompt_logprobs if opening.HasField("prompt_logprobs") else None
        return EngineRequest(
            list(opening.prompt_token_ids),
            sampling=None,
            namespace=read_namespace(opening, self._loop.info.identity.fingerprint),
            priority=opening.priority,
            remote=RemoteState(lendable=opening.lender.tokens),
            export=ExportOptions(opening.first_missing, opening.snapshot, scoring),
        )
