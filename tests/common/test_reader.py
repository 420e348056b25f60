"""Staged reads of many rounds, over a transport that the test can hold up or break."""

import asyncio
import threading

import pytest
import torch

from splitserve.common.base.errors import HandoffError
from splitserve.common.base.spans import Span
from splitserve.common.base.tasks import to_the_end
from splitserve.common.cache.layout import GroupLayout, PoolLayout, blocks_covering
from splitserve.common.cache.storage import Storage
from splitserve.common.spec.retention import FULL
from splitserve.common.transfer.pairing import BlockMapping
from splitserve.common.transfer.peers import Peer
from splitserve.common.transfer.reader import Reader
from splitserve.common.transfer.transport import Transport
from splitserve.common.wire.messages import layout_to_proto
from splitserve.kernels.backends import load_ops
from splitserve.kernels.ops import Pages
from splitserve.protos.v1.transfer_pb2 import Lease, Pool, Shard
from tests.support.services import soon

pytestmark = pytest.mark.anyio
HEADS, LAYERS, WIDTH, BLOCKS = Span(0, 2), Span(0, 3), 32, 40
TOKENS = Span(21, 500)
ROUNDS = 11  # of three blocks of 16
OPS = load_ops("native", threads=2)


def storage_of(block_size, dtype):
    layout = PoolLayout(LAYERS, HEADS, block_size, WIDTH, dtype)
    return Storage([GroupLayout(FULL, block_size, {"kv": layout})], [BLOCKS])


def blocks_of(storage):
    covered = blocks_covering(TOKENS, storage.pools["kv"].layout.block_size)
    return [7 * n % BLOCKS for n in range(covered.start, covered.stop)]


def store_locally(storage):
    """Values that bfloat16 holds exactly, written as a step would write them."""
    pool, seeded = storage.pools["kv"], torch.Generator().manual_seed(0)
    shape = 1, len(HEADS), 2 * len(LAYERS), len(TOKENS), WIDTH
    rows, size = torch.randn(shape, generator=seeded).bfloat16().float(), pool.layout.block_size
    blocks = blocks_of(storage)
    slots = [blocks[at // size - TOKENS.start // size] * size + at % size for at in TOKENS]
    origins, ends = (torch.tensor(s, dtype=torch.int32) for s in (range(len(TOKENS)), slots))
    OPS.copy_tokens(Pages(rows), origins, pool.pages(HEADS, LAYERS), ends)
    return storage


class Link(Transport):
    name = "link"

    def __init__(self, source, target):
        self._source, self._target = source.memory, target.memory
        self.is_open, self.begun, self.fails_at = asyncio.Event(), 0, None
        self.is_open.set()

    async def read(self, source, ranges):
        self.begun += 1
        if self.begun == self.fails_at:
            raise HandoffError("no route")
        await to_the_end(self.is_open.wait())
        for origin, end, size in zip(ranges.source, ranges.target, ranges.lengths, strict=True):
            self._target[end : end + size] = self._source[origin : origin + size]


class Handoff:
    def __init__(self, block_size=64, dtype="bfloat16"):
        self.source = store_locally(storage_of(16, "bfloat16"))
        self.target = storage_of(block_size, dtype)
        self.target.staging_bytes = 3 * self.source.pools["kv"].layout.block_bytes
        self.reader = Reader(0, self.target, self, verify=False)
        self.may_scatter, self.scatters = threading.Event(), []
        self.may_scatter.set()

    def copy_tokens(self, *arguments):
        self.scatters.append(arguments)
        assert self.may_scatter.wait(60)
        OPS.copy_tokens(*arguments)

    def owner(self):
        link = Link(self.source, self.target)
        return link, Peer("127.0.0.1:0", [link], timeout=60)

    def start(self, peer):
        pool = Pool(layout=layout_to_proto(self.source.pools["kv"].layout))
        mapping = BlockMapping("kv", TOKENS, blocks_of(self.source), blocks_of(self.target))
        lease = Lease(shards=[Shard(pools={"kv": pool})])
        return asyncio.create_task(self.reader.read(peer, lease, [mapping]))

    def buffers_held(self):
        return len(self.target.staging_offsets) - self.reader._staging.qsize()

    def has_the_local_pages(self):
        pool = self.target.pools["kv"]
        local = store_locally(storage_of(pool.layout.block_size, pool.layout.dtype))
        return torch.equal(self.target.memory[: pool.stop], local.memory[: pool.stop])


@pytest.mark.parametrize(
    ("block_size", "dtype"), [(64, "bfloat16"), (16, "fp8_e4m3"), (20, "int8"), (64, "float16")]
)
async def test_rounds_that_overlap_leave_the_pages_that_a_local_step_would(block_size, dtype):
    handoff = Handoff(block_size, dtype)
    link, peer = handoff.owner()
    await handoff.start(peer)
    assert link.begun == ROUNDS
    assert handoff.has_the_local_pages()


async def test_reads_go_on_during_a_scatter_and_leave_its_buffer_alone():
    handoff = Handoff()
    handoff.may_scatter.clear()
    link, peer = handoff.owner()
    read = handoff.start(peer)
    await soon(lambda: len(handoff.scatters) == 3)
    assert link.begun == handoff.buffers_held() == 3
    handoff.may_scatter.set()
    await read
    assert handoff.has_the_local_pages()


@pytest.mark.parametrize("ending", [asyncio.CancelledError, HandoffError])
async def test_a_read_that_is_cancelled_or_fails_ends_only_after_its_scatters(ending):
    handoff = Handoff()
    handoff.may_scatter.clear()
    link, peer = handoff.owner()
    link.fails_at = 3 if ending is HandoffError else None
    read = handoff.start(peer)
    await soon(lambda: link.begun == 3 and handoff.scatters)
    if ending is asyncio.CancelledError:
        read.cancel()
    await asyncio.wait([read], timeout=0.1)
    assert not read.done()
    assert handoff.buffers_held()
    handoff.may_scatter.set()
    with pytest.raises(ending):
        await read
    assert (link.begun, handoff.buffers_held()) == (3, 0)


async def test_a_stalled_owner_holds_two_buffers_until_its_reads_end_and_delays_no_other():
    handoff = Handoff()
    link, stalled = handoff.owner()
    link.is_open.clear()
    reads = [handoff.start(stalled) for _ in range(5)]
    await soon(lambda: link.begun)
    await handoff.start(handoff.owner()[1])
    assert handoff.has_the_local_pages()
    for read in reads:
        read.cancel()
    await soon(lambda: sum(read.done() for read in reads) == 4)
    assert link.begun == handoff.buffers_held() == 2
    link.is_open.set()
    await asyncio.wait(reads)
    assert (len(handoff.scatters), handoff.buffers_held()) == (ROUNDS, 0)
