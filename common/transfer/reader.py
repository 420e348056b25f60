"""One rank's part of a pull: it plans its own reads, and reads from the source ranks directly."""

import asyncio
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass

import grpc

from splitserve.common.base.errors import HandoffError
from splitserve.common.base.spans import Span
from splitserve.common.base.tasks import to_the_end, together
from splitserve.common.cache.storage import Pool, Storage
from splitserve.common.device.device import Device
from splitserve.common.transfer.checksums import checksum
from splitserve.common.transfer.pairing import BlockMapping
from splitserve.common.transfer.peers import Peer
from splitserve.common.transfer.planner import Ranges, Read, Round, plan_pull
from splitserve.common.transfer.selector import TransportSelector
from splitserve.common.transfer.transport import Source, Transport
from splitserve.common.wire.messages import layout_from_proto, span_to_proto
from splitserve.kernels.ops import Ops
from splitserve.protos.v1.transfer_pb2 import ChecksumRequest, Lease
from splitserve.protos.v1.transfer_pb2_grpc import TransferStub

_ROUNDS_AT_ONCE = 3  # one is scattered, one is read, and one waits at the transport


@dataclass(frozen=True, slots=True)
class ReadResult:
    transport: str
    mismatches: int  # reads whose checksum was not the owner's


@dataclass(frozen=True, slots=True)
class _Origin:
    peer: Peer
    selector: TransportSelector
    lease: Lease
    transport: Transport


class Reader:
    def __init__(self, rank: int, storage: Storage, ops: Ops, verify: bool) -> None:
        self._rank = rank
        self._storage = storage
        self._ops = ops
        self._verify = verify
        # A GPU's scatters share a stream anyway, and the first one compiles their kernel.
        self._scatter_turn = threading.Lock() if storage.device.is_gpu else nullcontext()
        self._staging: asyncio.LifoQueue[int] = asyncio.LifoQueue(len(storage.staging_offsets))
        for offset in storage.staging_offsets:
            self._staging.put_nowait(offset)

    async def read(self, peer: Peer, lease: Lease, mappings: list[BlockMapping]) -> ReadResult:
        """However it ends, even cancelled, it ends only once nothing more can be written."""
        selector = peer.selector_for(lease)
        origin = _Origin(peer, selector, lease, selector.transport_for(lease))
        rounds = ((mapping, round_) for mapping in mappings for round_ in self.plan(lease, mapping))

        async def take_rounds() -> int:
            return sum([await self._run(origin, mapping, round_) for mapping, round_ in rounds])

        mismatches = await together(take_rounds() for _ in range(_ROUNDS_AT_ONCE))
        return ReadResult(selector.or_fallback(origin.transport).name, sum(mismatches))

    def plan(self, lease: Lease, mapping: BlockMapping) -> list[Round]:
        return plan_pull(
            [layout_from_proto(shard.pools[mapping.pool].layout) for shard in lease.shards],
            mapping.source_blocks,
            self._storage.pools[mapping.pool].layout,
            mapping.target_blocks,
            mapping.tokens,
            self._rank,
            self._storage.staging_bytes,
        )

    @asynccontextmanager
    async def staging_buffer(self) -> AsyncIterator[int]:
        """The offset of one that nobody else uses."""
        offset = await self._staging.get()
        try:
            yield offset
        finally:
            self._staging.put_nowait(offset)

    async def _run(self, origin: _Origin, mapping: BlockMapping, round_: Round) -> int:
        layout, tokens, target = round_.staging, round_.tokens, self._storage.pools[mapping.pool]
        if layout is None:
            return await self._land(origin, mapping.pool, round_, target)
        blocks = 1 + max(read.landing_blocks[-1] for read in round_.reads)
        size = target.layout.block_size
        skipped = tokens.start // size - mapping.tokens.start // size
        async with AsyncExitStack() as held:
            # A scatter cannot stall, so the next round's read need not wait for it.
            async with origin.selector.staging_turn(origin.transport):
                offset = await held.enter_async_context(self.staging_buffer())
                staging = Pool(layout, blocks, target.memory, offset)
                mismatches = await self._land(origin, mapping.pool, round_, staging)
            target_blocks = mapping.target_blocks[skipped:]
            await to_the_end(
                asyncio.to_thread(self._scatter, staging, target, target_blocks, tokens)
            )
        return mismatches

    def _scatter(self, staging: Pool, target: Pool, blocks: Sequence[int], tokens: Span) -> None:
        device, layout = self._storage.device, staging.layout
        origins = layout.slots(range(staging.blocks), tokens)
        ends = target.layout.slots(blocks, tokens)
        with self._scatter_turn, device.aside():
            self._ops.copy_tokens(
                staging.pages(layout.heads, layout.layers),
                device.upload(origins),
                target.pages(layout.heads, layout.layers),
                device.upload(ends),
            )

    async def _land(self, origin: _Origin, pool: str, round_: Round, landing: Pool) -> int:
        lease = origin.lease
        # The owner may be bringing a drafter's pages up to date, and no output depends on them.
        is_deferred = any(pool in group.deferred for group in self._storage.layout)
        verify = (self._verify or lease.verify) and not is_deferred

        async def one(read: Read) -> bool:
            shard, ranges = lease.shards[read.rank], read.ranges
            source = Source(origin.peer.channel_to(shard), lease, read.rank)
            origins = ranges.source + shard.pools[pool].offset
            placed = Ranges(origins, ranges.target + landing.offset, ranges.lengths)
            await origin.selector.read(origin.transport, source, placed)
            return verify and await _differs(self._storage.device, source, pool, read, landing)

        return sum(await together(map(one, round_.reads)))


async def _differs(device: Device, source: Source, pool: str, read: Read, landing: Pool) -> bool:
    request = ChecksumRequest(
        lease_id=source.lease.id,
        blocks=read.source_blocks,
        heads=span_to_proto(read.heads),
        layers=span_to_proto(read.layers),
        pool=pool,
    )
    call = TransferStub(source.channel).Checksum(request)
    try:
        ours = await asyncio.to_thread(
            checksum, device, landing, read.landing_blocks, read.heads, read.layers
        )
        return ours != (await call).checksum
    except grpc.aio.AioRpcError as error:
        raise HandoffError(f"the owner gave no checksum: {error.details()}") from None
    finally:
        call.cancel()
