"""The owner's side, against a reader that the test plays by hand."""

import asyncio

import grpc
import pytest

from splitserve.common.rpc.channels import connect
from splitserve.common.wire.handshake import VERSIONS
from splitserve.protos.v1.prefill_pb2 import PrefillRequest, ReadComplete
from splitserve.protos.v1.prefill_pb2_grpc import PrefillStub
from splitserve.protos.v1.transfer_pb2 import ChecksumRequest, ReadRequest
from splitserve.protos.v1.transfer_pb2_grpc import TransferStub
from tests.support.engines import random_prompt
from tests.support.services import blocks_held, local_worker, soon

pytestmark = pytest.mark.anyio
PROMPT = random_prompt(0, 100)


class Reader:
    def __init__(self, worker, channel):
        self.worker, self.channel = worker, channel
        self.call = PrefillStub(channel).Prefill()

    async def open(self, **changes):
        fields = {
            "fingerprint": self.worker.loop.info.identity.fingerprint,
            "versions": {"oldest": VERSIONS.oldest, "newest": VERSIONS.newest},
            "prompt_token_ids": PROMPT,
        }
        await self.call.write(PrefillRequest(open=fields | changes))

    async def next(self):
        while (message := await self.call.read()).HasField("heartbeat"):
            pass
        return message

    async def announcements(self, **changes):
        await self.open(**changes)
        lease, pages = (await self.next()).lease, [(await self.next()).pages]
        while pages[-1].stop < len(PROMPT):
            pages.append((await self.next()).pages)
        return lease, pages

    async def read(self, lease, offset, length):
        request = ReadRequest(lease_id=lease.id, offsets=[offset], lengths=[length])
        return b"".join([part.data async for part in TransferStub(self.channel).Read(request)])

    async def nothing_is_held(self):
        await soon(lambda: blocks_held(self.worker) == len(self.worker.rank.leases) == 0)


@pytest.fixture
async def reader(tiny):
    options = {"transport": "grpc", "max_batch_tokens": 40}
    async with local_worker("prefill", tiny, **options) as (worker, at), connect(at) as channel:
        yield Reader(worker, channel)


async def test_whole_blocks_are_announced_chunk_by_chunk_from_what_the_reader_lacks(reader):
    _, pages = await reader.announcements(first_missing=16)
    assert len(pages) > 1
    assert all(part.stop % 16 == 0 and not part.logits for part in pages[:-1])
    assert sum(len(part.extents[0].blocks) for part in pages) == 6
    assert len(pages[-1].logits) == 4 * reader.worker.loop.info.limits.vocab_size

    await reader.call.write(PrefillRequest(read_complete={}))
    assert (await reader.next()).HasField("confirmed")
    assert await reader.call.code() == grpc.StatusCode.OK
    await reader.nothing_is_held()


async def test_a_reader_of_the_next_release_is_served_in_the_version_that_both_speak(reader):
    unknown_field = bytes([0xFA, 0x07, 2, 8, 1])
    await reader.call.write(PrefillRequest.FromString(unknown_field))
    versions = {"oldest": VERSIONS.newest, "newest": VERSIONS.newest + 1}
    lease, _ = await reader.announcements(versions=versions)
    await reader.call.write(PrefillRequest(read_complete=ReadComplete.FromString(unknown_field)))
    assert (await reader.next()).HasField("confirmed")
    assert lease.protocol_version == VERSIONS.newest


async def test_a_checksum_is_given_only_for_leased_pages(reader):
    lease, _ = await reader.announcements()
    checksum = TransferStub(reader.channel).Checksum
    good = {
        "lease_id": lease.id,
        "pool": "kv",
        "blocks": [0],
        "heads": {"stop": 1},
        "layers": {"stop": 3},
    }
    assert await checksum(ChecksumRequest(**good)) != await checksum(
        ChecksumRequest(**good | {"blocks": [1]})
    )
    for field, value in {"blocks": [7], "heads": {"stop": 3}, "pool": "ssm"}.items():
        with pytest.raises(grpc.aio.AioRpcError, match=field):
            await checksum(ChecksumRequest(**good | {field: value}))


async def test_heartbeats_keep_a_lease_and_silence_ends_it(reader):
    await reader.announcements()
    for _ in range(7):
        await reader.call.write(PrefillRequest(heartbeat={}))
        await asyncio.sleep(0.5)
    assert (len(reader.worker.rank.leases), blocks_held(reader.worker)) == (1, 7)
    with pytest.raises(grpc.aio.AioRpcError, match="silent"):
        await reader.next()
    await reader.nothing_is_held()


async def test_a_lease_covers_its_own_blocks_and_ends_with_its_stream(reader):
    lease, _ = await reader.announcements()
    storage = reader.worker.engine.storage
    size = 7 * storage.pools["kv"].layout.block_bytes
    assert await reader.read(lease, 0, size) == storage.memory[:size].numpy().tobytes()
    for offset, length in [(0, size + 1), (size, 1), (0, 2**63)]:
        with pytest.raises(grpc.aio.AioRpcError, match="outside the lease"):
            await reader.read(lease, offset, length)

    reader.call.cancel()
    await reader.nothing_is_held()
    with pytest.raises(grpc.aio.AioRpcError, match="lease has ended"):
        await reader.read(lease, 0, 1)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"fingerprint": b"other"}, "another model"),
        ({"versions": {"oldest": VERSIONS.newest + 1, "newest": 99}}, "protocol versions"),
        ({"versions": {"oldest": 1, "newest": 1}}, "protocol versions"),  # it knows no cache groups
        ({"prompt_token_ids": [10**6]}, "vocabulary"),
        ({"first_missing": len(PROMPT)}, "first_missing"),
    ],
)
async def test_a_bad_opening_is_refused(reader, changes, reason):
    await reader.open(**changes)
    with pytest.raises(grpc.aio.AioRpcError, match=reason):
        await reader.next()
    await reader.nothing_is_held()
