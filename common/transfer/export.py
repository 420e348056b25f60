"""The owner's side of a lease."""

import logging
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

from splitserve.common.base.errors import HandoffError, InvalidRequestError
from splitserve.common.checkpoint.identity import Identity
from splitserve.common.rpc.status import Context, errors_as_status
from splitserve.common.sampling.params import MAX_LOGPROBS, Limits, Sample
from splitserve.common.scheduler.cache_manager import Loan
from splitserve.common.telemetry.scope import serving
from splitserve.common.transfer.lease_stream import LeaseStream
from splitserve.common.wire.handshake import VERSIONS, Handshake
from splitserve.common.wire.messages import (
    extent_to_proto,
    handshake_from_proto,
    logprobs_to_proto,
)
from splitserve.protos.v1.prefill_pb2 import (
    Announcement,
    Confirmed,
    Heartbeat,
    Open,
    PrefillResponse,
    Scores,
)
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

    request: Open
    _ranks: OwnerRanks
    _stream: LeaseStream[PrefillResponse]
    _lease: Lease

    async def announce(self, pages: Announcement) -> None:
        await self._ranks.grant(self._lease, [list(extent.blocks) for extent in pages.extents])
        await self._stream.send(PrefillResponse(pages=pages))

    async def send_scores(self, scores: list[Sample]) -> None:
        await self._stream.send(PrefillResponse(scores=Scores(entries=logprobs_to_proto(scores))))

    async def confirm(self) -> None:
        """Returns once the reader has everything, and has been told that the lease held."""
        await self._stream.receive("read_complete")
        await self._stream.send(PrefillResponse(confirmed=Confirmed()))


def pages_of(loan: Loan) -> Announcement:
    return Announcement(
        stop=loan.stop, extents=map(extent_to_proto, loan.extents), lossy=not loan.exact
    )


class Exporter:
    def __init__(
        self, ranks: OwnerRanks, identity: Identity, limits: Limits, timeout: float
    ) -> None:
        self._ranks = ranks
        self._handshake = Handshake(VERSIONS, identity.fingerprint, identity)
        self._limits = limits
        self._timeout = timeout

    @asynccontextmanager
    async def open(self, context: Context) -> AsyncIterator[Export]:
        """Shakes hands and opens a lease. The block is interrupted if the reader goes away."""
        stream = LeaseStream(context, PrefillResponse(heartbeat=Heartbeat()), self._timeout)
        async with errors_as_status(context), stream.alive():
            request: Open = await stream.receive("open")
            with (
                serving(request.request_id, request.trace),
                self._ranks.lease(self._accept(request)) as lease,
            ):
                await stream.send(PrefillResponse(lease=lease))
                yield Export(request, self._ranks, stream, lease)

    def _accept(self, request: Open) -> int:
        """Returns the protocol version to use."""
        theirs = handshake_from_proto(request.versions, request.fingerprint, request.identity)
        try:
            version = self._handshake.agree(theirs)
        except HandoffError as error:
            refusal = f"{self._ranks.worker_id} cannot serve its reader, as {error}"
            logger.warning("%s", refusal)
            raise HandoffError(refusal) from None
        self._limits.check_prompt(list(request.prompt_token_ids))
        if request.prompt_logprobs > MAX_LOGPROBS:
            raise InvalidRequestError("prompt_logprobs", f"must be at most {MAX_LOGPROBS}")
        wants_pages = not request.HasField("prompt_logprobs")
        if request.first_missing + wants_pages > len(request.prompt_token_ids):
            raise InvalidRequestError("first_missing", "must lie inside the prompt")
        return version
