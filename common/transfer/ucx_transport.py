"""Moves blocks with UCX's tagged messages, through UCXX, which offers Python no one-sided read.

The reader asks over gRPC, and the owner checks the lease and sends one message for each range.
A receive cannot be taken back, so none is posted until its message has been announced. A read
that is given up then waits only for those under way, and later messages are thrown away.
"""

import asyncio
import os
import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import grpc
import numpy as np

from splitserve.common.base.bugs import BUGS
from splitserve.common.base.errors import HandoffError
from splitserve.common.base.spans import Span
from splitserve.common.base.tasks import mark_error_as_seen, to_the_end
from splitserve.common.cache.storage import Storage
from splitserve.common.transfer.mappings import Mappings
from splitserve.common.transfer.planner import Ranges
from splitserve.common.transfer.transport import Source, Transport
from splitserve.common.transfer.ucx_options import configure_ucx
from splitserve.common.transfer.ucx_worker import Job, UcxWorker
from splitserve.protos.v1 import transfer_pb2, transfer_pb2_grpc

_INDEX_BITS = 24  # a tag is a read's random id, and then the index of a range
_SENDS_AT_ONCE = 256
_STRAGGLER_SECONDS = 30
_GREETING_BYTES = 64 << 10  # more than a probe, and than UCX sends without a rendezvous


@dataclass(slots=True)
class _Read:
    memory: Any
    missing: dict[int, slice]  # by tag
    is_wanted: bool = True
    under_way: deque[Any] = field(default_factory=deque)


class UcxTransport(Transport):
    name = "ucx"

    def __init__(self, storage: Storage, loopback_only: bool) -> None:
        configure_ucx(loopback_only, storage.device.is_gpu)
        if storage.device.is_gpu:
            # Or the owner might write instead, and keep the reader's memory mapped.
            os.environ.setdefault("UCX_RNDV_SCHEME", "get_zcopy")
        storage.device.activate()
        buffers = [storage.device.allocate(_GREETING_BYTES) for _ in range(2)]
        self._memory, self._scratch, self._greeting = (
            memory if memory.is_cuda else memory.numpy() for memory in (storage.memory, *buffers)
        )
        self._mappings = Mappings(storage.device, before_mapping=self._greet)
        self._reads: dict[int, _Read] = {}
        self._waste = bytearray(1)
        self._worker = UcxWorker(storage.device.activate, self._receive)

    def advertise(self, shard: transfer_pb2.Shard) -> None:
        shard.ucx = True

    def withdraw(self) -> None:
        self._worker.start(self._worker.disconnect()).result(_STRAGGLER_SECONDS)

    def reaches(self, shard: transfer_pb2.Shard) -> bool:
        return shard.ucx

    async def read(self, source: Source, ranges: Ranges) -> None:
        await self._mappings.keep(source)
        await self._read_into(self._memory, source, ranges)

    async def probe(self, source: Source, span: Span) -> None:
        ranges = Ranges(*np.array([[span.start], [0], [len(span)]]))
        await self._mappings.keep(source)
        await self._read_into(self._scratch, source, ranges)

    async def _greet(self, source: Source) -> None:
        """UCX 1.21 never unmaps the first allocation that it meets on a GPU, cache or no cache.

        So that one is made a small one.
        """
        ranges = Ranges(*np.array([[0], [0], [_GREETING_BYTES]]))
        await self._read_into(self._scratch, source, ranges, greeting=True)

    async def _read_into(
        self, memory: Any, source: Source, ranges: Ranges, greeting: bool = False
    ) -> None:
        read_id, lengths = secrets.randbits(64 - _INDEX_BITS), ranges.lengths.tolist()
        request = transfer_pb2.SendRequest(
            ranges=source.request(ranges),
            ucx_address=self._worker.address,
            first_tag=read_id << _INDEX_BITS,
            greeting=greeting,
        )
        missing = _by_tag(request.first_tag, ranges.target.tolist(), lengths)
        self._reads[read_id] = read = _Read(memory, missing)
        landed = asyncio.wrap_future(self._worker.start(self._land(read)))
        call = transfer_pb2_grpc.TransferStub(source.channel).Send(request)
        try:
            await call
            await asyncio.wait([landed], timeout=_STRAGGLER_SECONDS)
        except grpc.aio.AioRpcError as error:
            raise HandoffError(f"a UCX read failed: {error.details()}") from None
        finally:
            call.cancel()
            read.is_wanted = False
            del self._reads[read_id]
            if not landed.done():
                self._worker.wake()
            landed.add_done_callback(mark_error_as_seen)  # it must not replace a cancellation
            await to_the_end(asyncio.wait([landed]))
        landed.result()
        if read.missing:
            raise HandoffError(f"a UCX read lacks {len(read.missing)} of {len(lengths)} ranges")

    async def send(self, request: transfer_pb2.SendRequest, check: Callable[[], object]) -> None:
        """The owner's side. `check` raises once the ranges may no longer be read."""
        ranges = request.ranges
        parts = list(_by_tag(request.first_tag, list(ranges.offsets), list(ranges.lengths)).items())
        memory = self._memory
        if request.greeting:
            memory, parts = self._greeting, [(request.first_tag, slice(None))]
        for some in Span(0, len(parts)).pieces(_SENDS_AT_ONCE):
            check()
            job = self._send(request.ucx_address, memory, parts[some.start : some.stop])
            await asyncio.wrap_future(self._worker.start(job))

    def forget(self, owner_id: str) -> None:
        """The owner makes the connections, and drops those whose peer has gone."""
        self._mappings.forget(owner_id)

    def _send(self, address: bytes, memory: Any, parts: list[tuple[int, slice]]) -> Job:
        worker = self._worker
        try:
            endpoint = worker.endpoint(address)
            sends = deque(
                endpoint.tag_send(worker.array(memory[part]), worker.tag(tag))
                for tag, part in parts
            )
        except BUGS:
            raise
        except Exception as error:  # UCXX's exceptions share no other base
            raise HandoffError(f"UCX cannot reach the reader: {error}") from None
        yield from _until_over(sends, lambda: False)

    def _land(self, read: _Read) -> Job:
        return _until_over(read.under_way, lambda: read.is_wanted and bool(read.missing))

    def _receive(self, probe: Any) -> None:
        worker, tag = self._worker, probe.sender_tag.value
        read = self._reads.get(tag >> _INDEX_BITS)
        part = read.missing.get(tag) if read and read.is_wanted else None
        if read and part and part.stop - part.start == probe.length:
            del read.missing[tag]
            target = worker.array(read.memory[part])
            read.under_way.append(worker.native.tag_recv_with_handle(target, probe))
        else:
            worker.native.tag_recv_with_handle(worker.array(self._waste), probe)


def _by_tag(first: int, offsets: list[int], lengths: list[int]) -> dict[int, slice]:
    pairs = enumerate(zip(offsets, lengths, strict=True))
    return {first | index: slice(at, at + size) for index, (at, size) in pairs if size}


def _until_over(requests: deque[Any], more_will_come: Callable[[], bool]) -> Job:
    """Raises for a request that failed, but only once all the others have ended too."""
    failure = None
    while True:
        while requests and requests[0].completed:
            try:
                requests.popleft().check_error()
            except Exception as error:
                failure = error
        if not (requests or more_will_come()):
            break
        yield
    if failure is not None:
        raise HandoffError(f"a UCX transfer failed: {failure}")
