"""The prefill service: computes a prompt, and lends its blocks for as long as the stream lasts."""

import logging
from contextlib import closing
from dataclasses import dataclass
from typing import Self

from splitserve.common.engine.events import Computed, PromptScores
from splitserve.common.engine.loop import EngineLoop
from splitserve.common.engine.residency import Residency
from splitserve.common.rpc.status import Context
from splitserve.common.telemetry.scope import Stages
from splitserve.common.transfer.export import Exporter
from splitserve.common.worker.prefix_sources import PrefixSources
from splitserve.common.worker.worker import Worker
from splitserve.protos.v1.prefill_pb2 import Announcement
from splitserve.protos.v1.prefill_pb2_grpc import PrefillServicer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PrefillService(PrefillServicer):
    _loop: EngineLoop
    _residency: Residency
    _exporter: Exporter
    _prefixes: PrefixSources

    @classmethod
    def of(cls, worker: Worker) -> Self:
        return cls(worker.loop, worker.residency, worker.exporter, worker.prefixes)

    async def Prefill(self, requests: object, context: Context) -> None:  # type: ignore[override]
        async with (
            self._exporter.open(context) as export,
            self._residency.holding(export.request) as request,
        ):
            opening = export.opening
            logger.debug("Prefilling %r", opening.request_id)
            with (
                closing(Stages("prefill.queue")) as stages,
                self._loop.submit(self._prefixes.expecting(request)) as handle,
                self._prefixes.keeping(handle),
            ):
                inbound = await handle.admitted()
                queue_ms = stages.begin(None)
                # Before anything is announced: if it fails, the sequence moves to other blocks.
                if inbound:
                    await self._prefixes.borrow(inbound, opening.lender, opening.request_id)
                stages.begin("prefill.compute")
                async for event in handle:
                    match event:
                        case PromptScores(scores):
                            await export.send_scores(scores)
                        case Computed(loan, logits, usage):
                            pages = Announcement(logits=logits, cached_tokens=usage.cached_tokens)
                            pages.borrowed_tokens = usage.borrowed_tokens
                            if logits:
                                pages.queue_ms = queue_ms
                                pages.compute_ms = stages.begin("prefill.hold")
                            await export.announce(loan, pages)
                await export.confirm()
