"""The owner's side of a lease."""

import logging
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

from splitserve.common.base.errors import HandoffError, InvalidRequestError
from splitserve.common.checkpoint.identity import Identity
from splitserve.common.engine.gate import Gate
from splitserve.common.engine.info import EngineInfo
from splitserve.common.rpc.status import Context, errors_as_status
from splitserve.common.sampling.params import MAX_LOGPROBS, Sample
from splitserve.common.scheduler.cache_manager import Loan
from splitserve.common.scheduler.request import EngineRequest, ExportOptions, RemoteState
from splitserve.common.telemetry.scope import serving
from splitserve.common.transfer.lease_stream import LeaseStream
from splitserve.common.wire.handshake import VERSIONS, Handshake
from splitserve.common.wire.images import images_from_proto
from splitserve.common.wire.messages import (
    extent_to_proto,
    handshake_from_proto,
    logprobs_to_proto,
    share_from_proto,
)
from splitserve.common.wire.namespace import read_namespace
from splitserve.protos.v1.prefill_pb2 import Announcement, Confirmed, Open, PrefillResponse, Scores
from splitserve.protos.v1.transfer_pb2 import Lease

logger = logging.getLogger(__name__)


class OwnerRanks(Protocol):
    """All the ranks of the owner."""

    worker_id: str

    def lease(self, protocol_version: int) -> AbstractContextManager[Lease]: ...

    async def grant(self, lease: Lease, blocks: list[list[int]]) -> None: ...


@dataclass(frozen=True, slots=True)
class Export:
    """Whatever is announced must stay held until `confirm` has returned."""

    opening: Open
    request: EngineRequest  # the same, for the engine
    _ranks: OwnerRanks
    _stream: LeaseStream[PrefillResponse]
    _lease: Lease

    async def announce(self, loan: Loan, pages: Announcement) -> None:
        """Sends `pages`, with the loan's blocks, once every rank lets the reader take those."""
        await self._ranks.grant(self._lease, [extent.blocks for extent in loan.extents])
        pages.stop, pages.lossy = loan.stop, not loan.exact
        pages.extents.extend(map(extent_to_proto, loan.extents))
        await self._stream.send(PrefillResponse(pages=pages))

    async def send_scores(self, scores: list[Sample]) -> None:
        await self._stream.send(PrefillResponse(scores=Scores(entries=logprobs_to_proto(scores))))

    async def confirm(self) -> None:
        """Returns once the reader has everything, and has been told that the lease held."""
        await self._stream.receive("read_complete")
        await self._stream.send(PrefillResponse(confirmed=Confirmed()))


@dataclass(frozen=True, slots=True)
class Exporter:
    _ranks: OwnerRanks
    _info: EngineInfo
    _timeout: float
    _gate: Gate

    @asynccontextmanager
    async def open(self, context: Context) -> AsyncIterator[Export]:
        """Shakes hands and opens a lease. The block is interrupted if the reader goes away."""
        stream = LeaseStream(context, PrefillResponse, self._timeout)
        async with errors_as_status(context), stream.alive():
            opening: Open = await stream.receive("open")
            with serving(opening.request_id, opening.trace):
                async with self._gate.passing():
                    version = agree(self._ranks.worker_id, self._info.identity, opening)
                    request = self._read(opening)
                    with self._ranks.lease(version) as lease:
                        await stream.send(PrefillResponse(lease=lease))
                        yield Export(opening, request, self._ranks, stream, lease)

    def _read(self, opening: Open) -> EngineRequest:
        self._info.limits.check_prompt(prompt := list(opening.prompt_token_ids))
        if opening.prompt_logprobs > MAX_LOGPROBS:
            raise InvalidRequestError("prompt_logprobs", f"must be at most {MAX_LOGPROBS}")
        scoring = opening.prompt_logprobs if opening.HasField("prompt_logprobs") else None
        wants_pages = scoring is None
        if opening.first_missing + wants_pages > len(prompt):
            raise InvalidRequestError("first_missing", "must lie inside the prompt")
        return EngineRequest(
            prompt,
            sampling=None,
            namespace=read_namespace(opening, self._info.identity.fingerprint),
            priority=opening.priority,
            resumed=opening.resumed,
            remote=RemoteState(lendable=opening.lender.tokens),
            export=ExportOptions(opening.first_missing, opening.snapshot, scoring),
            stable_tokens=opening.stable_tokens,
            images=images_from_proto(opening.images, len(prompt)),
            share=share_from_proto(opening.tenant),
        )


def agree(owner: str, identity: Identity, opening: Open) -> int:
    """Returns the protocol version to use."""
    theirs = handshake_from_proto(opening.versions, opening.fingerprint, opening.identity)
    try:
        return Handshake(VERSIONS, identity.fingerprint, identity).agree(theirs)
    except HandoffError as error:
        refusal = f"{owner} cannot serve its reader, as {error}"
        logger.warning("%s", refusal)
        raise HandoffError(refusal) from None
