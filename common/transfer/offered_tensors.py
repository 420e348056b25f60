"""Reads a model from a trainer's ranks as if it were a file, however they have split it."""

import asyncio
import hashlib
import math
import secrets
from collections import defaultdict
from collections.abc import Coroutine
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import grpc
import numpy as np
import torch
from torch import Tensor

from splitserve.common.base.errors import HandoffError, StartupError
from splitserve.common.base.spans import Span
from splitserve.common.base.tasks import together
from splitserve.common.cache.storage import Storage
from splitserve.common.checkpoint.header import Entry
from splitserve.common.checkpoint.tensor_files import DTYPES
from splitserve.common.rpc.channels import Access, connect, describe_failure
from splitserve.common.transfer.factory import open_transports
from splitserve.common.transfer.planner import Offsets, Ranges
from splitserve.common.transfer.selector import TransportSelector, seconds_allowed
from splitserve.common.transfer.transport import Source, Transport, owner_of
from splitserve.protos.v1.trainer_pb2 import ListRequest, ListResponse, TensorBlock
from splitserve.protos.v1.trainer_pb2_grpc import TrainerStub

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class _Trainer:
    address: str
    source: Source
    selector: TransportSelector


@dataclass(frozen=True, eq=False)
class _Block:
    trainer: _Trainer
    message: TensorBlock


class OfferReader:
    """A rank's way to trainers. It has memory of its own, as the cache's may be given back."""

    def __init__(self, transport: str, loopback_only: bool, timeout: float) -> None:
        self.timeout = timeout
        self.in_turn = asyncio.Lock()
        self._how = transport, loopback_only
        self._trainers: list[_Trainer] = []
        self._channels: list[grpc.aio.Channel] = []

    @cached_property
    def storage(self) -> Storage:
        return Storage([], [])

    @cached_property
    def _transports(self) -> list[Transport]:
        transport, loopback_only = self._how
        return open_transports(
            transport, f"reader-{secrets.token_hex(6)}", self.storage, loopback_only
        )

    async def open(self, offers: list[str]) -> "OfferedTensors":
        """Each is SECRET@HOST:PORT. They can be read until the next `open` or `close`."""
        await self.close()
        transports = await asyncio.to_thread(lambda: self._transports)
        blocks = []
        for secret, _, address in (offer.rpartition("@") for offer in offers):
            self._channels.append(channel := connect(address, Access(secret)))
            listing = await self._list(address, channel)
            selector = TransportSelector(owner_of(listing.lease), transports, self.timeout)
            self._trainers.append(
                trainer := _Trainer(address, Source(channel, listing.lease, 0), selector)
            )
            blocks += [_Block(trainer, block) for block in listing.blocks]
        return OfferedTensors(self, blocks)

    async def _list(self, address: str, channel: grpc.aio.Channel) -> ListResponse:
        try:
            return await TrainerStub(channel).List(ListRequest(), timeout=self.timeout)
        except grpc.aio.AioRpcError as error:
            raise StartupError(f"the trainer at {address} {describe_failure(error)}.") from None

    async def confirm(self) -> None:
        """A read over NIXL cannot tell whether the trainer has let go of its memory."""
        await together(self._list(one.address, one.source.channel) for one in self._trainers)

    async def close(self) -> None:
        trainers, channels, self._trainers, self._channels = self._trainers, self._channels, [], []
        for trainer in trainers:
            trainer.selector.forget()
        await together(channel.close() for channel in channels)


class OfferedTensors:
    """It is made on the event loop, and read from any other thread."""

    def __init__(self, reader: OfferReader, blocks: list[_Block]) -> None:
        self._reader, self._loop = reader, asyncio.get_running_loop()
        self._blocks: dict[str, list[_Block]] = defaultdict(list)
        self.entries: dict[str, Entry] = {}
        # Ranks that replicate a block offer the same box, and one of them will do.
        for block in {_box(block.message): block for block in blocks}.values():
            name, entry = block.message.name, _entry(block.message)
            if self.entries.setdefault(name, entry) != entry:
                raise StartupError(f"the offers differ in the shape or the dtype of {name}.")
            self._blocks[name].append(block)
        contents = sorted({(_box(b.message), b.message.dtype, b.message.digest) for b in blocks})
        if len(contents) > sum(map(len, self._blocks.values())):
            raise StartupError("two offers have different values for the same part of a tensor.")
        self.digest = hashlib.sha256(repr(contents).encode()).digest()

    def read(self, name: str, span: Span) -> Tensor:
        out = torch.empty(len(span), dtype=torch.uint8)
        for piece in span.pieces(self._reader.storage.staging_bytes):
            reads = [(block.trainer, _ranges(block, piece)) for block in self._blocks[name]]
            _check_tiling(name, [ranges for _, ranges in reads], len(piece))
            self._wait(self._land(reads, out[piece.within(span)]), len(piece))
        return out

    def confirm(self) -> None:
        self._wait(self._reader.confirm(), 0)

    async def _land(self, reads: list[tuple[_Trainer, Ranges]], out: Tensor) -> None:
        """It is never cancelled, so a read that has stalled keeps later ones out of the memory."""
        async with self._reader.in_turn:
            await together(
                one.selector.read(one.selector.transport_for(one.source.lease), one.source, ranges)
                for one, ranges in reads
                if ranges.total_bytes
            )
            await asyncio.to_thread(out.copy_, self._reader.storage.memory[: len(out)])

    def _wait(self, work: Coroutine[Any, Any, T], size: int) -> T:
        seconds = 2 * seconds_allowed(self._reader.timeout, size)
        try:
            return asyncio.run_coroutine_threadsafe(work, self._loop).result(seconds)
        except TimeoutError:
            raise StartupError(f"a read from the trainer took over {seconds:.0f} s.") from None
        except HandoffError as error:
            raise StartupError(f"the trainer's weights cannot be read: {error}.") from None


def _box(block: TensorBlock) -> tuple[str, tuple[tuple[int, int], ...]]:
    return block.name, tuple((span.start, span.stop) for span in block.spans)


def _entry(block: TensorBlock) -> Entry:
    shape, (_, spans) = list(block.shape), _box(block)
    fits = len(spans) == len(shape) and all(
        a <= b <= n for (a, b), n in zip(spans, shape, strict=True)
    )
    if block.dtype not in DTYPES or not fits:
        raise StartupError(f"{block.name} is offered as {block.dtype} {spans}, of {shape}.")
    return Entry(block.dtype, shape, Span(0, math.prod(shape) * DTYPES[block.dtype].itemsize))


@lru_cache(maxsize=1024)
def _runs(shape: tuple[int, ...], spans: tuple[tuple[int, int], ...]) -> tuple[Offsets, int]:
    """Where each unbroken run of a box's elements starts in the whole tensor, and their length."""
    cut = max((axis for axis, n in enumerate(shape) if spans[axis] != (0, n)), default=None)
    if cut is None:
        return np.zeros(1, np.int64), math.prod(shape)
    starts = np.zeros(1, np.int64)
    for axis, (start, stop) in enumerate(spans[: cut + 1]):
        indices = np.arange(start, start + 1 if axis == cut else stop)
        starts = (starts[:, None] + indices * math.prod(shape[axis + 1 :])).ravel()
    return starts, (spans[cut][1] - spans[cut][0]) * math.prod(shape[cut + 1 :])


def _ranges(block: _Block, piece: Span) -> Ranges:
    """Of the block's bytes that lie in that piece of the tensor's, which lands at 0."""
    message = block.message
    starts, length = _runs(tuple(message.shape), _box(message)[1])
    size = DTYPES[message.dtype].itemsize
    first, last = np.searchsorted(starts, [piece.start / size - length, piece.stop / size])
    begins = starts[first:last] * size
    low, high = np.maximum(begins, piece.start), np.minimum(begins + length * size, piece.stop)
    sources = message.offset + np.arange(first, last) * length * size + low - begins
    kept = high > low
    return Ranges(sources[kept], (low - piece.start)[kept], (high - low)[kept])


def _check_tiling(name: str, parts: list[Ranges], size: int) -> None:
    starts = np.concatenate([ranges.target for ranges in parts])
    stops = np.sort(starts + np.concatenate([ranges.lengths for ranges in parts]))
    if not np.array_equal(np.append(np.sort(starts), size), np.append(0, stops)):
        raise StartupError(f"the offers have a gap or an overlap in {name}.")
