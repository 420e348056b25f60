"""Moves blocks in gRPC messages. It works wherever the services can talk at all."""

from collections.abc import Iterable, Iterator

import grpc

from splitserve.common.cache.storage import Storage
from splitserve.common.errors import HandoffError
from splitserve.common.transfer.planner import Ranges
from splitserve.common.transfer.transport import Source
from splitserve.protos.v1 import transfer_pb2, transfer_pb2_grpc


class GrpcTransport:
    name = "grpc"

    def __init__(self, storage: Storage) -> None:
        self._memory = storage.memory.numpy().data

    def advertise(self, shard: transfer_pb2.Shard) -> None:
        pass

    def reaches(self, shard: transfer_pb2.Shard) -> bool:
        return True

    async def read(self, source: Source, ranges: Ranges) -> None:
        lengths = ranges.lengths.tolist()
        request = transfer_pb2.ReadRequest(
            lease_id=source.lease.id, offsets=ranges.source.tolist(), lengths=lengths
        )
        targets = ByteRanges(self._memory, ranges.target.tolist(), lengths)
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
        if received != ranges.total_bytes:
            raise HandoffError(f"a gRPC read gave {received} bytes of {ranges.total_bytes}")

    def forget(self, owner_id: str) -> None:
        pass


class ByteRanges:
    """Scattered ranges of memory, consumed as if they lay end to end."""

    def __init__(self, memory: memoryview, offsets: Iterable[int], lengths: Iterable[int]) -> None:
        self._ranges = (memory[at : at + n] for at, n in zip(offsets, lengths, strict=True) if n)
        self._current = memory[:0]

    def take(self, size: int) -> Iterator[memoryview]:
        while size and (current := self._current or next(self._ranges, self._current)):
            taken, self._current = current[:size], current[size:]
            size -= len(taken)
            yield taken
