"""The reader's side of a lease: has every rank read its part of each announced range."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import dataclass, field

import grpc

from splitserve.common.base.errors import HandoffError
from splitserve.common.base.spans import Span
from splitserve.common.base.tasks import mark_error_as_seen
from splitserve.common.engine.inbound import Inbound
from splitserve.common.engine.info import EngineInfo
from splitserve.common.telemetry.rates import Rate
from splitserve.common.telemetry.scope import current_scope, span
from splitserve.common.transfer.grpc_transport import GrpcTransport
from splitserve.common.transfer.lease_stream import LeaseStream
from splitserve.common.transfer.pairing import BlockMapping, PoolPairing
from splitserve.common.transfer.peers import Peer, Peers
from splitserve.common.transfer.reader import ReadResult
from splitserve.common.transfer.selector import seconds_allowed
from splitserve.common.wire.handshake import VERSIONS
from splitserve.common.wire.images import image_to_proto
from splitserve.common.wire.messages import (
    extent_from_proto,
    identity_to_proto,
    layout_from_proto,
    sample_from_proto,
    versions_to_proto,
)
from splitserve.common.wire.namespace import write_namespace
from splitserve.protos.v1.cache_pb2_grpc import CacheStub
from splitserve.protos.v1.prefill_pb2 import (
    Announcement,
    Open,
    PrefillRequest,
    PrefillResponse,
    ReadComplete,
    Scores,
)
from splitserve.protos.v1.prefill_pb2_grpc import PrefillStub
from splitserve.protos.v1.transfer_pb2 import Lease
from splitserve.protos.v1.worker_pb2 import Totals

logger = logging.getLogger(__name__)

# Has every rank of the replica read its part from the owner at that address.
Fetch = Callable[[str, Lease, list[BlockMapping]], Awaitable[list[ReadResult]]]


class Pull:
    """Reads run in the background, and each pins the blocks that it writes.

    So the blocks of a read that was given up stay in quarantine until it really is over, whatever
    has become of their request.
    """

    def __init__(
        self,
        puller: "Puller",
        peer: Peer,
        stream: LeaseStream[PrefillRequest],
        lease: Lease,
        inbound: Inbound,
    ) -> None:
        self._puller = puller
        self._address = peer.address
        self._stream = stream
        self._inbound = inbound
        self._scored = 0
        self._reads: list[asyncio.Task[None]] = []
        self._one_at_a_time = asyncio.Lock()

        sources = [
            {name: layout_from_proto(pool.layout) for name, pool in shard.pools.items()}
            for shard in lease.shards
        ]
        same_drafter = lease.drafter == puller.info.drafter_fingerprint
        self._pairing = PoolPairing(sources, puller.info.layouts, with_deferred=same_drafter)
        self.lease = lease
        self.transport = peer.selector_for(lease).transport_for(lease).name
        self.position = inbound.start  # reads have begun for all before it
        self.exact = self._pairing.is_exact
        self.total_bytes = 0
        self.seconds = 0.0

    def close(self) -> None:
        for read in self._reads:
            read.cancel()

    async def next_pages(self, up_to: int) -> Announcement:
        pages: Announcement | Scores = await self._stream.receive("pages", "scores")
        while isinstance(pages, Scores):
            self._take(pages)
            pages = await self._stream.receive("pages", "scores")
        if not self.position < pages.stop <= up_to:
            raise HandoffError(
                f"the owner announced {pages.stop} tokens, after {self.position} of at most {up_to}"
            )
        self.exact &= not pages.lossy
        return pages

    async def remaining_scores(self) -> None:
        while self._scored < len(self._inbound.request.prompt) - 1:
            self._take(await self._stream.receive("scores"))

    def start(self, pages: Announcement, end: int) -> None:
        """Reads what a sequence needs of the announcement in order to go on from `end`."""
        tokens, self.position = Span(self.position, pages.stop), pages.stop
        offered = self._pairing.accept(list(map(extent_from_proto, pages.extents)))
        pin = ExitStack()
        reserved = pin.enter_context(self._inbound.reserve(tokens, end, offered))
        mappings = self._pairing.mappings(offered, reserved)
        self.total_bytes += self._pairing.total_bytes(mappings)
        read = asyncio.create_task(self._read(tokens, mappings))
        read.add_done_callback(lambda _: pin.close())
        # Nobody awaits a read whose handoff has already failed for another reason.
        read.add_done_callback(mark_error_as_seen)
        self._reads.append(read)

    async def finish(self) -> None:
        timeout = seconds_allowed(self._puller.timeout, self.total_bytes)
        done, pending = await asyncio.wait(
            self._reads, timeout=timeout, return_when=asyncio.FIRST_EXCEPTION
        )
        for read in done:
            read.result()
        if pending:
            raise HandoffError(f"a {self.transport} read took over {timeout:.0f} s")
        self._puller.rate.add(self.total_bytes, self.seconds)
        self._puller.totals.read_bytes[self.transport] += self.total_bytes
        self._puller.totals.read_seconds[self.transport] += self.seconds

    def _take(self, scores: Scores) -> None:
        inbound, first = self._inbound, self._scored
        self._scored += len(scores.entries)
        if self._scored >= len(inbound.request.prompt):
            raise HandoffError("the owner scored more tokens than the prompt has")
        tokens = inbound.tokens[first + 1 : self._scored + 1]
        inbound.deliver_scores(first, list(map(sample_from_proto, tokens, scores.entries)))

    async def _read(self, tokens: Span, mappings: list[BlockMapping]) -> None:
        # A stalled owner then holds one range in quarantine, and not the whole prompt.
        async with self._one_at_a_time:
            started = time.perf_counter()
            with span("transfer.read") as reading:
                reading.set({"splitserve.tokens": len(tokens)})
                results = await self._puller.fetch(self._address, self.lease, mappings)
            self.seconds += time.perf_counter() - started
        if mismatches := sum(result.mismatches for result in results):
            self._puller.checksum_mismatches += mismatches
            raise HandoffError("the pages that arrived do not match the owner's checksums")
        if any(result.transport == GrpcTransport.name for result in results):
            self.transport = GrpcTransport.name  # a fallback on any rank is the one to report


@dataclass(slots=True)
class Puller:
    info: EngineInfo
    fetch: Fetch
    peers: Peers
    timeout: float
    totals: Totals = field(default_factory=Totals)
    rate: Rate = field(default_factory=Rate)
    checksum_mismatches: int = 0

    @asynccontextmanager
    async def open(self, inbound: Inbound, address: str, request: Open) -> AsyncIterator[Pull]:
        """Opens a lease on what the sequence lacks. The block is to finish the pull.

        It is left only once the owner has confirmed its lease, or else with `HandoffError`.
        """
        request.prompt_token_ids[:] = inbound.tokens
        request.first_missing = request.first_missing or inbound.start
        request.images.extend(image_to_proto(i, inbound.is_handoff) for i in inbound.request.images)
        write_namespace(inbound.request.namespace, request)
        async with self.peers.use(address) as peer:
            if inbound.is_handoff:
                call = PrefillStub(peer.channel).Prefill()
            else:
                call = CacheStub(peer.channel).Lend()
            async with self.lease(call, request) as (stream, lease):
                with closing(Pull(self, peer, stream, lease, inbound)) as pull:
                    yield pull
                await stream.send(PrefillRequest(read_complete=ReadComplete()))
                await stream.receive("confirmed")

    @asynccontextmanager
    async def lease(
        self, call: "grpc.aio.StreamStreamCall[PrefillRequest, PrefillResponse]", request: Open
    ) -> AsyncIterator[tuple[LeaseStream[PrefillRequest], Lease]]:
        """Shakes hands over that call, which ends with the block."""
        identity = self.info.identity
        request.MergeFrom(
            Open(
                versions=versions_to_proto(VERSIONS),
                fingerprint=identity.fingerprint,
                identity=identity_to_proto(identity),
                trace=current_scope().parent.carrier(),
            )
        )
        stream = LeaseStream(call, PrefillRequest, self.timeout)
        try:
            async with stream.alive():
                await stream.send(PrefillRequest(open=request))
                lease: Lease = await stream.receive("lease")
                if not VERSIONS.oldest <= (chosen := lease.protocol_version) <= VERSIONS.newest:
                    raise HandoffError(
                        f"the owner chose protocol version {chosen}, outside {VERSIONS}"
                    )
                yield stream, lease
        finally:
            call.cancel()

    async def borrow(self, inbound: Inbound, address: str, request_id: str) -> None:
        """Fetches the start of a prompt from the worker that has it cached.

        It only saves work, so whatever goes wrong, the sequence goes on to be computed.
        """
        start, borrowed = inbound.start, 0
        request = Open(
            request_id=request_id, resumed=len(inbound.tokens) > len(inbound.request.prompt)
        )
        with span("transfer.borrow") as borrowing:
            try:
                async with self.open(inbound, address, request) as pull:
                    pages = await pull.next_pages(up_to=len(inbound.tokens) - 1)
                    # A request that moves has been generating from those pages already.
                    if not pull.exact and not request.resumed:
                        raise HandoffError("its pages are less precise than ours")
                    pull.start(pages, end=pages.stop)
                    await pull.finish()
            except HandoffError as error:
                logger.info(
                    "Computing all of %r, as %r lent nothing: %s", request_id, address, error
                )
                inbound.abandon()
            else:
                inbound.complete(pages.stop, pull.exact)
                borrowed = pages.stop - start
            borrowing.set({"splitserve.lender": address, "splitserve.tokens": borrowed})
