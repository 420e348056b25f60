"""Moves blocks in gRPC messages. It works wherever the services can talk at all."""

from collections.abc import AsyncIterator, Iterable, Iterator

import grpc

from splitserve.common.cache.storage import KvStorage
from splitserve.common.errors import HandoffError, InvalidRequestError
from splitserve.common.rpc.status import Context, errors_as_status
from splitserve.common.transfer.leases import Leases
from splitserve.common.transfer.planner import Plan
from splitserve.common.transfer.transport import Source
from splitserve.protos.v1 import transfer_pb2, transfer_pb2_grpc

_MESSAGE_BYTES = 1 << 20


class GrpcTransport:
    name = "grpc"

    def __init__(self, storage: KvStorage) -> None:
        self._memory = storage.memory.numpy().data

    def advertise(self, shard: transfer_pb2.Shard) -> None:
        pass

    def reaches(self, shard: transfer_pb2.Shard) -> bool:
        return True

    async def read(self, source: Source, plan: Plan) -> None:
        lengths = plan.lengths.tolist()
        request = transfer_pb2.ReadRequest(
            lease_id=source.lease.id, offsets=plan.source.tolist(), lengths=lengths
        )
        targets = _ByteRanges(self._memory, plan.target.tolist(), lengths)
        received = 0
        call = transfer_pb2_grpc.TransferStub(source.channel).Read(request)
        try:
            async for response in call:
                data = memoryview(response.data)
                received += len(data)
                for target in targets.take(len(data)):
                    target[:], data = data[: len(target)], data[len(target) :]
        except grpc.aio.AioRpcError as error:
            raise HandoffError(f"a gRPC read failed: {error.details()}") from None
        finally:
            call.cancel()
        if received != plan.total_bytes:
            raise HandoffError(f"a gRPC read gave {received} bytes of {plan.total_bytes}")

    def forget(self, owner_id: str) -> None:
        pass


class TransferService(transfer_pb2_grpc.TransferServicer):
    """The owner's side."""

    def __init__(self, storage: KvStorage, leases: Leases) -> None:
        self._memory = storage.memory.numpy().data
        self._block_bytes = storage.layout.block_bytes
        self._leases = leases

    async def Read(
        self, request: transfer_pb2.ReadRequest, context: Context
    ) -> AsyncIterator[transfer_pb2.ReadResponse]:
        async with errors_as_status(context):
            self._check_ranges(request)
            sources = _ByteRanges(self._memory, request.offsets, request.lengths)
            while data := b"".join(sources.take(_MESSAGE_BYTES)):
                self._leases.blocks(request.lease_id)  # it may have ended since the last message
                yield transfer_pb2.ReadResponse(data=data)

    def _check_ranges(self, request: transfer_pb2.ReadRequest) -> None:
        if len(request.offsets) != len(request.lengths):
            raise InvalidRequestError("lengths", "must have one entry per offset")
        leased, size = set(self._leases.blocks(request.lease_id)), self._block_bytes
        for offset, length in zip(request.offsets, request.lengths, strict=True):
            if not leased.issuperset(range(offset // size, (offset + length - 1) // size + 1)):
                raise InvalidRequestError("offsets", f"{offset}+{length} is outside the lease")


class _ByteRanges:
    """Scattered ranges of memory, consumed as if they lay end to end."""

    def __init__(self, memory: memoryview, offsets: Iterable[int], lengths: Iterable[int]) -> None:
        self._ranges = (memory[at : at + n] for at, n in zip(offsets, lengths, strict=True) if n)
        self._current = memory[:0]

    def take(self, size: int) -> Iterator[memoryview]:
        while size and (current := self._current or next(self._ranges, self._current)):
            taken, self._current = current[:size], current[size:]
            size -= len(taken)
            yield taken
