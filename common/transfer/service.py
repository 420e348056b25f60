"""What each rank of an owner serves to readers over gRPC."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from functools import partial

from splitserve.common.base.errors import HandoffError, InvalidRequestError
from splitserve.common.base.tasks import to_the_end
from splitserve.common.cache.storage import Pool, Storage
from splitserve.common.device import machine
from splitserve.common.rpc.status import Context, errors_as_status
from splitserve.common.transfer.checksums import checksum
from splitserve.common.transfer.grpc_transport import ByteRanges, copying
from splitserve.common.transfer.leases import Leases
from splitserve.common.transfer.mappings import MemoryUsers
from splitserve.common.transfer.transport import Transport
from splitserve.common.transfer.ucx_transport import UcxTransport
from splitserve.common.wire.messages import span_from_proto
from splitserve.protos.v1 import transfer_pb2, transfer_pb2_grpc
from splitserve.protos.v1.transfer_pb2 import MapRequest, MapResponse

_MESSAGE_BYTES = 1 << 20


class TransferService(transfer_pb2_grpc.TransferServicer):
    def __init__(
        self,
        storage: Storage,
        leases: Leases,
        transports: Iterable[Transport] = (),
        users: MemoryUsers | None = None,
    ) -> None:
        self._storage = storage
        self._leases = leases
        self._users = users or MemoryUsers()
        self._ucx = next((t for t in transports if isinstance(t, UcxTransport)), None)

    async def Read(
        self, request: transfer_pb2.ReadRequest, context: Context
    ) -> AsyncIterator[transfer_pb2.ReadResponse]:
        async with errors_as_status(context):
            self._check_ranges(request)
            sources = ByteRanges(request.offsets, request.lengths)
            while ranges := sources.take(_MESSAGE_BYTES):
                self._leases.covered(request.lease_id)  # it may have ended since the last message
                with self._users.using():
                    data = await copying(self._storage.device, partial(self._storage.read, ranges))
                yield transfer_pb2.ReadResponse(data=data)

    async def Map(self, request: MapRequest, context: Context) -> None:  # type: ignore[override]
        async with errors_as_status(context):
            self._leases.covered(request.lease_id)
            with self._users.using() as recall:
                share = partial(self._storage.device.share, self._storage.memory)
                handle = await copying(self._storage.device, share)
                await context.write(MapResponse(ipc_handle=handle, machine_id=machine.machine_id()))
                await recall.wait()
                await context.write(MapResponse())
                await asyncio.Event().wait()  # for the reader to cancel

    async def Send(
        self, request: transfer_pb2.SendRequest, context: Context
    ) -> transfer_pb2.SendResponse:
        async with errors_as_status(context):
            if self._ucx is None:
                raise HandoffError("the owner was started without --transport ucx")
            if not request.greeting:
                self._check_ranges(request.ranges)
            await self._ucx.send(request, partial(self._leases.covered, request.ranges.lease_id))
        return transfer_pb2.SendResponse()

    async def Checksum(
        self, request: transfer_pb2.ChecksumRequest, context: Context
    ) -> transfer_pb2.ChecksumResponse:
        async with errors_as_status(context):
            if (pool := self._storage.pools.get(request.pool)) is None:
                raise InvalidRequestError("pool", "is none that this model keeps")
            blocks = set(request.blocks)
            covered = self._leases.covered(request.lease_id).blocks[pool.group]
            if len(blocks) < len(request.blocks) or blocks - covered:
                raise InvalidRequestError("blocks", "must be distinct, and not outside the lease")
            heads, layers = span_from_proto(request.heads), span_from_proto(request.layers)
            if (heads & pool.layout.heads, layers & pool.layout.layers) != (heads, layers):
                raise InvalidRequestError("heads", "and layers must be ones that this rank holds")
            work = partial(checksum, self._storage.device, pool, request.blocks, heads, layers)
            with self._users.using():
                value = await to_the_end(asyncio.to_thread(work))
        return transfer_pb2.ChecksumResponse(checksum=value)

    def _check_ranges(self, request: transfer_pb2.ReadRequest) -> None:
        if len(request.offsets) != len(request.lengths):
            raise InvalidRequestError("lengths", "must have one entry per offset")
        covered = self._leases.covered(request.lease_id)
        pools = [pool for pool in self._storage.pools.values() if pool.layout.block_bytes]
        other = covered.other_bytes
        for offset, length in zip(request.offsets, request.lengths, strict=True):
            if other.start <= offset <= offset + length <= other.stop:
                continue
            if not any(_lies_in(p, covered.blocks[p.group], offset, length) for p in pools):
                raise InvalidRequestError("offsets", f"{offset}+{length} is outside the lease")


def _lies_in(pool: Pool, blocks: set[int], offset: int, length: int) -> bool:
    start, size = offset - pool.offset, pool.layout.block_bytes
    return all(block in blocks for block in range(start // size, (start + length - 1) // size + 1))
