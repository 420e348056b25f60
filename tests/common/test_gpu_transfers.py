"""What the transports do for a GPU, on host memory behind a device that says it is one."""

import asyncio
import contextlib
import os
import threading
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from splitserve.common.base.errors import HandoffError
from splitserve.common.base.spans import Span
from splitserve.common.cache.layout import GroupLayout, PoolLayout
from splitserve.common.cache.storage import Storage
from splitserve.common.config.settings import WorkerSettings
from splitserve.common.device import machine
from splitserve.common.device.device import Device
from splitserve.common.rpc.channels import connect, grpc_server
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.spec.retention import FULL
from splitserve.common.transfer.factory import open_transports
from splitserve.common.transfer.leases import Leases
from splitserve.common.transfer.mappings import MemoryUsers
from splitserve.common.transfer.planner import Ranges
from splitserve.common.transfer.service import TransferService
from splitserve.common.transfer.transport import Source, owner_of
from splitserve.common.transfer.ucx_options import configure_ucx
from splitserve.common.wire.messages import sampling_to_proto
from splitserve.protos.v1.decode_pb2 import DecodeRequest, PrefillTarget
from splitserve.protos.v1.transfer_pb2 import Lease, Shard
from splitserve.protos.v1.worker_pb2 import ControlRequest
from splitserve.router.fleet.token_feed import DecodeClient
from tests.support.engines import random_prompt
from tests.support.programs import require_extra
from tests.support.services import local_worker, soon

pytestmark = pytest.mark.anyio

LAYOUT = PoolLayout(Span(0, 1), Span(0, 1), 64, 128, "float32")
SIZE = LAYOUT.block_bytes
BLOCK = Ranges(*np.array([[0], [0], [SIZE]]))


class PretendGpu(Device):
    """Lists what it maps. Its copies and its unmapping wait while `free_to_go` is clear."""

    is_gpu = True

    def __init__(self):
        self.events = []
        self.is_waiting = False
        self.free_to_go = threading.Event()
        self.free_to_go.set()

    def share(self, memory):
        return b"handle"

    @contextlib.contextmanager
    def mapped(self, handle):
        self.events.append(f"mapped {handle.decode()}")
        yield
        self._wait()
        self.events.append("unmapped")

    @contextlib.contextmanager
    def aside(self):
        self._wait()
        yield

    def _wait(self):
        assert threading.current_thread() is not threading.main_thread()
        self.is_waiting = True
        assert self.free_to_go.wait(60)
        self.is_waiting = False


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


def open_rank(name):
    storage = Storage(
        [GroupLayout(FULL, LAYOUT.block_size, {"kv": LAYOUT})], [1], device=PretendGpu()
    )
    settings = WorkerSettings(model="none", transport=name)
    return storage, open_transports(settings.transport, os.urandom(8).hex(), storage, True)[0]


@contextlib.asynccontextmanager
async def pair(name):
    if name == "ucx":
        require_extra("ucx")
    (theirs, offered), (ours, transport) = open_rank(name), open_rank(name)
    theirs.memory[:SIZE] = 7
    lease, leases, users = Lease(id="lease", owner_id="owner"), Leases(), MemoryUsers()
    leases.grant(lease.id, [[0]])
    offered.advertise(lease.shards.add())
    service = TransferService(theirs, leases, [offered], users)
    services = [service]
    async with (
        asyncio.timeout(120),
        grpc_server("127.0.0.1", 0, services) as server,
        connect(f"127.0.0.1:{server.port}") as channel,
    ):
        yield SimpleNamespace(
            read=lambda: transport.read(Source(channel, lease, 0), BLOCK),
            forget=lambda: transport.forget(owner_of(lease)),
            landed=lambda: bool((ours.memory[:SIZE] == 7).all()),
            reader=ours.device,
            owner=theirs.device,
            transport=transport,
            leases=leases,
            users=users,
            server=server,
        )


@pytest.mark.parametrize("name", ["nixl", "ucx"])
async def test_reads_share_one_mapping_and_a_recall_waits_until_it_is_gone(name):
    async with pair(name) as link:
        await asyncio.gather(link.read(), link.read())
        await link.read()
        assert (link.landed(), link.reader.events) == (True, ["mapped handle"])

        link.reader.free_to_go.clear()
        recall = asyncio.create_task(link.users.recall(100))
        await soon(lambda: link.reader.is_waiting)
        assert not (await asyncio.wait([recall], timeout=0.1))[0]
        link.reader.free_to_go.set()
        await recall
        assert link.reader.events[1:] == ["unmapped"]
        assert not getattr(link.transport, "_remote_names", None)

        await link.read()
        assert link.reader.events[2:] == ["mapped handle"]
        link.forget()
        await soon(lambda: link.reader.events[3:] == ["unmapped"])


async def test_an_owner_that_goes_is_unmapped_with_no_further_read():
    async with pair("nixl") as link:
        await link.read()
        await link.server.finish_calls(0)
        await soon(lambda: link.reader.events == ["mapped handle", "unmapped"])
        with pytest.raises(HandoffError, match="not mapped"):
            await link.read()


async def test_a_read_does_not_rely_on_a_mapping_that_is_being_let_go():
    async with pair("nixl") as link:
        await link.read()
        link.reader.free_to_go.clear()
        recall = asyncio.create_task(link.users.recall(100))
        await soon(lambda: link.reader.is_waiting)
        read = asyncio.create_task(link.read())
        await asyncio.wait([read], timeout=0.1)
        link.reader.free_to_go.set()
        await read
        assert link.reader.events == ["mapped handle", "unmapped", "mapped handle"]
        link.forget()
        await recall


async def test_a_recall_gives_up_on_a_reader_that_hangs(caplog):
    async with pair("nixl") as link:
        await link.read()
        link.reader.free_to_go.clear()
        await link.users.recall(0.05)
        link.reader.free_to_go.set()
        assert "1 readers still have the cache mapped" in caplog.text


async def test_memory_is_offered_only_under_a_lease():
    async with pair("nixl") as link:
        link.leases.revoke("lease")
        with pytest.raises(HandoffError, match="the lease has ended"):
            await link.read()
        assert not link.reader.events


async def test_a_read_goes_on_if_its_owner_is_forgotten_while_it_waits_for_the_mapping():
    async with pair("nixl") as link:
        read = asyncio.create_task(link.read())
        await asyncio.sleep(0)
        link.forget()
        await read
        assert (link.landed(), link.reader.events) == (True, ["mapped handle"])


async def test_the_first_ucx_message_is_not_from_the_cache(monkeypatch):
    async with pair("ucx") as link:
        seen, receive = [], link.transport._worker._on_message

        def note(probe):
            receive(probe)
            seen.append(any(r.memory is link.transport._memory for r in reads.values()))

        reads = link.transport._reads
        monkeypatch.setattr(link.transport._worker, "_on_message", note)
        await link.read()
        assert (seen, link.transport._scratch.any(), link.landed()) == ([False, True], False, True)


async def test_a_worker_frees_its_cache_only_after_its_readers_have_unmapped_it(tiny, monkeypatch):
    async with (
        local_worker("prefill", tiny, transport="nixl") as (prefill, source),
        local_worker("decode", tiny, transport="nixl") as (decode, address),
        connect(address) as channel,
    ):
        gpu, owner = PretendGpu(), prefill.engine.storage.device
        [nixl, *_] = decode.rank.transports
        monkeypatch.setattr(nixl, "_mappings", replace(nixl._mappings, _device=gpu))
        monkeypatch.setattr(owner, "share", gpu.share)
        monkeypatch.setattr(owner, "give_back", lambda _: gpu.events.append("freed"))
        for seed in range(2):
            request = DecodeRequest(
                prompt_token_ids=random_prompt(seed, 40),
                sampling=sampling_to_proto(SamplingParams(1)),
                prefill=PrefillTarget(address=source, always=True),
            )
            assert [response async for response in DecodeClient(channel).decode(request)]
            await prefill.lifecycle.control(ControlRequest(suspend=True))
            await prefill.lifecycle.control(ControlRequest(resume=True))
        assert gpu.events == ["mapped handle", "unmapped", "freed"] * 2


@pytest.mark.parametrize("side", ["reader", "owner"])
async def test_grpc_waits_for_a_device_copy_off_the_loop_and_outlasts_it(side):
    async with pair("grpc") as link:
        device = getattr(link, side)
        device.free_to_go.clear()
        read = asyncio.create_task(link.read())
        await soon(lambda: device.is_waiting)
        read.cancel()
        # The reader's blocks must not be reused yet, nor the owner's memory freed.
        end = read if side == "reader" else asyncio.create_task(link.users.recall(100))
        assert not (await asyncio.wait([end], timeout=0.1))[0]
        device.free_to_go.set()
        await asyncio.wait([end, read])
        await link.read()
        assert link.landed()


@pytest.mark.parametrize(
    ("ours", "theirs", "domain", "is_reached"),
    [
        (0, 1, "host pid ipc", True),
        (0, 1, "host pid other", True),
        (0, 1, "host other ipc", False),
        (0, 0, "other pid ipc", False),
        (0, None, "host pid ipc", False),
        (None, 0, "host pid ipc", False),
        (None, None, "host pid other", False),
    ],
)
def test_without_rdma_nixl_tries_only_pairs_that_ucx_can_read_between(
    monkeypatch, ours, theirs, domain, is_reached
):
    monkeypatch.setattr(machine, "rdma_devices", list)
    monkeypatch.setattr(machine, "ipc_domain", lambda: "host pid ipc")
    _, transport = open_rank("nixl")
    transport._gpu = ours
    assert transport.reaches(Shard(nixl={"gpu": theirs, "ipc_domain": domain})) == is_reached


def test_ucx_on_a_gpu_reads_without_nvlink_and_caches_no_mapping_unless_the_user_says():
    names = "UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "UCX_CUDA_IPC_CACHE"
    configure_ucx(True, on_gpu=True)
    assert [os.environ[name] for name in names] == ["on", "n"]
    os.environ["UCX_CUDA_IPC_CACHE"] = "y"
    configure_ucx(True, on_gpu=True)
    assert os.environ["UCX_CUDA_IPC_CACHE"] == "y"
