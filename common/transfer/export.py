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
from splitserve.common.transfer.link import Link
from splitserve.common.wire.handshake import VERSIONS, Credentials
from splitserve.common.wire.messages import (
    credentials_from_proto,
    extent_to_proto,
    logprobs_to_proto,
)
from splitserve.protos.v1.prefill_pb2 import (
    Confirmed,
    Heartbeat,
    Open,
    Pages,
    PrefillResponse,
    Scores,
)
from splitserve.protos.v1.transfer_pb2 import Lease

logger = logging.getLogger(__name__)


class Lessor(Protocol):
    """All the ranks of the owner."""

    worker_id: str

    def lease(self, protocol_version: int) -> AbstractContextManager[Lease]: ...

    async def grant(self, lease: Lease, blocks: list[list[int]]) -> None: ...


@dataclass(frozen=True, slots=True)
class Export:
    """Whatever is announced must stay held until `confirm` has returned."""

    request: Open
    _lessor: Lessor
    _link: Link[PrefillResponse]
    _lease: Lease

    async def announce(self, pages: Pages) -> None:
        await self._lessor.grant(self._lease, [list(extent.blocks) for extent in pages.extents])
        await self._link.send(PrefillResponse(pages=pages))

    async def send_scores(self, scores: list[Sample]) -> None:
        await self._link.send(PrefillResponse(scores=Scores(entries=logprobs_to_proto(scores))))

    async def confirm(self) -> None:
        """Returns once the reader has everything, and has been told that the lease held."""
        await self._link.receive("read_complete")
        await self._link.send(PrefillResponse(confirmed=Confirmed()))


def pages_of(loan: Loan) -> Pages:
    return Pages(stop=loan.stop, extents=map(extent_to_proto, loan.extents), lossy=not loan.exact)


class Exporter:
    def __init__(self, lessor: Lessor, identity: Identity, limits: Limits, timeout: float) -> None:
        self._lessor = lessor
        self._credentials = Credentials(VERSIONS, identity.fingerprint, identity)
        self._limits = limits
        self._timeout = timeout

    @asynccontextmanager
    async def open(self, context: Context) -> AsyncIterator[Export]:
        """Shakes hands and opens a lease. The block is interrupted if the reader goes away."""
        link = Link(context, PrefillResponse(heartbeat=Heartbeat()), self._timeout)
        async with errors_as_status(context), link.alive():
            request: Open = await link.receive("open")
            with (
                serving(request.request_id, request.trace),
                self._lessor.lease(self._accept(request)) as lease,
            ):
                await link.send(PrefillResponse(lease=lease))
                yield Export(request, self._lessor, link, lease)

    def _accept(self, request: Open) -> int:
        """Returns the protocol version to use."""
        theirs = credentials_from_proto(request.versions, request.fingerprint, request.identity)
        try:
            version = self._credentials.agree(theirs)
        except HandoffError as error:
            refusal = f"{self._lessor.worker_id} cannot serve its reader, as {error}"
            logger.warning("%s", refusal)
            raise HandoffError(refusal) from None
        self._limits.check_prompt(list(request.prompt_token_ids))
        if request.prompt_logprobs > MAX_LOGPROBS:
            raise InvalidRequestError("prompt_logprobs", f"must be at most {MAX_LOGPROBS}")
        wants_pages = not request.HasField("prompt_logprobs")
        if request.first_missing + wants_pages > len(request.prompt_token_ids):
            raise InvalidRequestError("first_missing", "must lie inside the prompt")
        return version
