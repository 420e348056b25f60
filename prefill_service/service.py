"""The prefill service: computes a prompt, and lends its blocks for as long as the stream lasts."""

import logging
from contextlib import closing
from functools import partial

from splitserve.common.base.spans import Span
from splitserve.common.cache.layout import blocks_covering
from splitserve.common.engine.loop import EngineLoop, Until
from splitserve.common.rpc.channels import AddService
from splitserve.common.rpc.status import Context
from splitserve.common.scheduler.sequence import Sequence, State
from splitserve.common.telemetry.scope import Stages
from splitserve.common.transfer.export import Export, Exporter
from splitserve.common.transfer.pull import Puller
from splitserve.common.wire.messages import TOKENS_PER_MESSAGE
from splitserve.common.worker.worker import Worker
from splitserve.protos.v1.prefill_pb2 import Pages
from splitserve.protos.v1.prefill_pb2_grpc import PrefillServicer, add_PrefillServicer_to_server

logger = logging.getLogger(__name__)


class PrefillService(PrefillServicer):
    def __init__(self, loop: EngineLoop, exporter: Exporter, puller: Puller) -> None:
        self._loop = loop
        self._exporter = exporter
        self._puller = puller

    async def Prefill(self, requests: object, context: Context) -> None:  # type: ignore[override]
        async with self._exporter.open(context) as export:
            request = export.request
            logger.debug("Prefilling %r", request.request_id)
            sequence = Sequence(
                list(request.prompt_token_ids),
                sampling=None,
                wanted_checkpoint=request.checkpoint,
                lendable=request.lender.tokens,
                namespace=self._loop.engine.namespace(request.cache_salt),
                priority=request.priority,
                scoring=request.prompt_logprobs if request.HasField("prompt_logprobs") else None,
            )
            with (
                closing(Stages("prefill.queue")) as stages,
                self._loop.scheduled(sequence) as until,
            ):
                await until(lambda: sequence.state is not State.WAITING)
                queue_ms = stages.begin(None)
                # Before anything is announced: if it fails, the sequence moves to other blocks.
                if sequence.state is State.BORROWING:
                    await self._puller.borrow(sequence, request.lender.address, request.request_id)
                stages.begin("prefill.compute")
                await self._announce_as_computed(export, sequence, until, stages, queue_ms)
                await export.confirm()

    async def _announce_as_computed(
        self, export: Export, sequence: Sequence, until: Until, stages: Stages, queue_ms: float
    ) -> None:
        length, block_size = len(sequence.tokens), self._loop.engine.scheduler.config.block_size

        def readable() -> int:
            """Whole blocks, until the last: no block is read while it is being written."""
            computed = sequence.computed
            return computed if computed == length else computed - computed % block_size

        def has_news() -> bool:
            return readable() > announced or len(sequence.scores) > scored or sequence.finished

        announced, scored = export.request.first_missing, 0
        while announced < length or sequence.is_scoring or scored < len(sequence.scores):
            await until(has_news)
            if sequence.error:
                raise sequence.error
            if scores := sequence.scores[scored : scored + TOKENS_PER_MESSAGE]:
                scored += len(scores)
                await export.send_scores(scores)
                continue
            tokens = Span(announced, readable())
            pages = Pages(
                stop=tokens.stop,
                blocks=sequence.blocks[blocks_covering(tokens, block_size)],
                logits=sequence.logits,
                slots=sequence.export_slots if tokens.stop == length else [],
                cached_tokens=sequence.cached_tokens or 0,
                borrowed_tokens=sequence.borrowed_tokens,
                drafter_stop=min(sequence.speculation.cached, tokens.stop),
            )
            if tokens.stop == length:
                pages.queue_ms, pages.compute_ms = queue_ms, stages.begin("prefill.hold")
            await export.announce(pages)
            announced = tokens.stop


def services(worker: Worker) -> dict[str, AddService]:
    service = PrefillService(worker.loop, worker.exporter, worker.puller)
    return {"splitserve.v1.Prefill": partial(add_PrefillServicer_to_server, service)}
