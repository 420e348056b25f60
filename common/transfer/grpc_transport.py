"""Moves blocks in gRPC messages. It works wherever the services can talk at all."""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

import grpc

from splitserve.common.base.errors import HandoffError
from splitserve.common.base.spans import Span
from splitserve.common.base.tasks import to_the_end
from splitserve.common.cache.storage import Storage
from splitserve.common.device.device import Device
from splitserve.common.transfer.planner import Ranges
from splitserve.common.transfer.transport import Source, Transport
from splitserve.protos.v1 import transfer_pb2_grpc

T = TypeVar("T")


async def copying(device: Device, copy: Callable[[], T]) -> T:
    """A copy to or from a GPU waits for the device, which the event loop must not.

    However it ends, even cancelled, the copy is over.
    """
    return await to_the_end(asyncio.to_thread(copy)) if device.is_gpu else copy()


class GrpcTransport(Transport):
    """It is the last resort, so it is never set aside, and never probed."""

    name = "grpc"

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    async def read(self, source: Source, ranges: Ranges) -> None:
        targets = ByteRanges(ranges.target.tolist(), ranges.lengths.tolist())
        received = 0
        call = transfer_pb2_grpc.TransferStub(source.channel).Read(source.request(ranges))
        try:
            async for response in call:
                received += len(data := response.data)
                if received > ranges.total_bytes:
                    break
                write = partial(self._storage.write, targets.take(len(data)), data)
                await copying(self._storage.device, write)
        except grpc.aio.AioRpcError as error:
            raise HandoffError(f"a gRPC read failed: {error.details()}") from None
        finally:
            call.cancel()
        if received != ranges.total_bytes:
            raise HandoffError(f"a gRPC read gave {received} bytes of {ranges.total_bytes}")


class ByteRanges:
    """Scattered ranges of memory, consumed as if they lay end to end."""

    def __init__(self, offsets: Iterable[int], lengths: Iterable[int]) -> None:
        self._ranges = (Span(at, at + n) for at, n in zip(offsets, lengths, strict=True) if n)
        self._current = Span(0, 0)

    def take(self, size: int) -> list[slice]:
        taken = []
        while size and (current := self._current or next(self._ranges, self._current)):
            stop = min(current.stop, current.start + size)
            taken.append(slice(current.start, stop))
            self._current, size = Span(stop, current.stop), size - (stop - current.start)
        return taken
