"""A replica's answers to `splitserve doctor`.

A measurement goes from one staging buffer to another, so it shows and disturbs nothing cached.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
import numpy as np
import xxhash

from splitserve.common.base.errors import HandoffError
from splitserve.common.base.spans import Span
from splitserve.common.base.tasks import to_the_end
from splitserve.common.device import machine
from splitserve.common.device.device import Device
from splitserve.common.rpc.channels import describe_failure
from splitserve.common.rpc.status import Context, errors_as_status
from splitserve.common.transfer.nixl_transport import NixlTransport
from splitserve.common.transfer.peers import Peer
from splitserve.common.transfer.planner import Ranges
from splitserve.common.transfer.transport import Source, Transport
from splitserve.common.wire.handshake import VERSIONS
from splitserve.common.worker.rank import Rank
from splitserve.common.worker.replica import Replica
from splitserve.protos.v1.doctor_pb2 import (
    ExamineRequest,
    ExamineResponse,
    MeasureRequest,
    MeasureResponse,
    OfferRequest,
    OfferResponse,
)
from splitserve.protos.v1.doctor_pb2_grpc import DoctorServicer, DoctorStub
from splitserve.protos.v1.transfer_pb2 import Lease

_OFFER_BYTES = 8 << 20  # it fits a staging buffer
_RANGE_BYTES = 1 << 20
_COPIES_PER_READ = 4
_MEASURE_SECONDS = 0.25
_OFFER_SECONDS = 30


def examine(device: Device, kernels: str, transports: list[Transport]) -> ExamineResponse:
    shm, shm_free = machine.shared_memory()
    return ExamineResponse(
        machine_id=machine.machine_id(),
        kernels=kernels,
        device=str(device.where),
        transports=[transport.name for transport in transports],
        nixl_backends=[n for t in transports if isinstance(t, NixlTransport) for n in t.plugins],
        shm_bytes=shm,
        shm_free_bytes=shm_free,
        rdma_devices=machine.rdma_devices(),
    )


class DoctorService(DoctorServicer):
    def __init__(self, leader: Rank, replica: Replica) -> None:
        self._replica = replica
        self._storage, self._kernels = leader.engine.storage, leader.engine.ops.name
        self._transports, self._peers, self._reader = leader.transports, leader.peers, leader.reader
        self._timeout = leader.settings.peer_timeout
        self._one_at_a_time = asyncio.Lock()  # handoffs need the other buffers

    async def Examine(self, request: ExamineRequest, context: Context) -> ExamineResponse:
        return examine(self._storage.device, self._kernels, self._transports)

    async def Offer(self, request: OfferRequest, context: Context) -> None:  # type: ignore[override]
        async with errors_as_status(context), self._buffer() as (lease, at):
            checksum = await to_the_end(asyncio.to_thread(self._fill, at))
            self._replica.leases.covered(lease.id).other_bytes = Span(at, at + _OFFER_BYTES)
            await context.write(
                OfferResponse(lease=lease, offset=at, length=_OFFER_BYTES, checksum=checksum)
            )
            await asyncio.sleep(_OFFER_SECONDS)

    async def Measure(self, request: MeasureRequest, context: Context) -> MeasureResponse:
        async with (
            errors_as_status(context),
            self._buffer() as (_, at),
            self._peers.use(request.address) as peer,
        ):
            call = DoctorStub(peer.channel).Offer(OfferRequest(), timeout=_OFFER_SECONDS)
            try:
                offer = await call.read()
                if not isinstance(offer, OfferResponse) or offer.length > _OFFER_BYTES:
                    raise HandoffError("the owner offered nothing that fits")
                return await self._measure(peer, offer, at)
            except grpc.aio.AioRpcError as error:
                refused = error.code() == grpc.StatusCode.ABORTED
                reason = error.details() if refused else f"the owner {describe_failure(error)}"
                raise HandoffError(reason) from None
            finally:
                call.cancel()

    @asynccontextmanager
    async def _buffer(self) -> AsyncIterator[tuple[Lease, int]]:
        """Under a lease, for which a worker waits before it gives its memory back."""
        try:
            await asyncio.wait_for(self._one_at_a_time.acquire(), self._timeout)
        except TimeoutError:
            raise HandoffError(f"{self._replica.worker_id} is in another measurement") from None
        try:
            with self._replica.lease(VERSIONS.newest) as lease:
                async with self._reader.staging_buffer() as offset:
                    yield lease, offset
        finally:
            self._one_at_a_time.release()

    async def _measure(self, peer: Peer, offer: OfferResponse, at: int) -> MeasureResponse:
        selector, source = peer.selector_for(offer.lease), Source(peer.channel, offer.lease, 0)
        pieces = Span(0, offer.length).pieces(_RANGE_BYTES) * _COPIES_PER_READ
        starts, lengths = np.array([(piece.start, len(piece)) for piece in pieces], np.int64).T
        ranges = Ranges(offer.offset + starts, at + starts, lengths)
        transport = selector.transport_for(offer.lease)
        await selector.read(transport, source, ranges)  # it connects, and falls back if it must

        before = await asyncio.to_thread(machine.tcp_bytes_received)
        result, started = MeasureResponse(), time.perf_counter()
        while result.seconds < _MEASURE_SECONDS:
            await selector.read(transport, source, ranges)
            result.moved_bytes += ranges.total_bytes
            result.seconds = time.perf_counter() - started
        after = await asyncio.to_thread(machine.tcp_bytes_received)
        result.tcp_bytes = sum(max(0, n - before.get(inode, 0)) for inode, n in after.items())
        result.transport = selector.or_fallback(transport).name

        arrived = await asyncio.to_thread(self._storage.read, [slice(at, at + offer.length)])
        if xxhash.xxh3_64_intdigest(arrived) != offer.checksum:
            raise HandoffError(f"the bytes that came over {result.transport} are not the owner's")
        return result

    def _fill(self, at: int) -> int:
        self._storage.write([slice(at, at + _OFFER_BYTES)], noise := os.urandom(_OFFER_BYTES))
        return xxhash.xxh3_64_intdigest(noise)
