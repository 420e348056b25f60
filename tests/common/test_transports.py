"""What every transport must do. The owner is another process, so that it can be stopped."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest

from splitserve.common.base.errors import HandoffError, StartupError
from splitserve.common.base.spans import Span
from splitserve.common.device import machine
from splitserve.common.rpc.channels import connect
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.transfer import selector
from splitserve.common.transfer.planner import Ranges
from splitserve.common.transfer.transport import PROBE_BYTES, Source, owner_of
from splitserve.common.wire.messages import sampling_to_proto
from splitserve.protos.v1.decode_pb2 import DecodeRequest, PrefillTarget
from splitserve.protos.v1.transfer_pb2 import Lease, Shard
from splitserve.router.fleet.token_feed import DecodeClient
from tests.support.engines import generate, make_engine, random_prompt
from tests.support.owners import (
    LEASED_BYTES,
    NIXL_OVER_TCP,
    contents,
    open_rank,
    open_rank_with_fallback,
    owner,
    read_and_die,
)
from tests.support.programs import require_extra, require_program
from tests.support.services import blocks_held, local_worker, soon

pytestmark = pytest.mark.anyio

CONTENTS = contents()
PIECE = 1 << 16
EVERYTHING = [(at, at, PIECE) for at in range(0, LEASED_BYTES, PIECE)]


@pytest.fixture(scope="module", params=["nixl", "nixl/tcp", "ucx", "ucx/tcp", "grpc"])
def name(request):
    name, _, wire = request.param.partition("/")
    if name == "ucx":
        require_extra("ucx")
    over_tcp = NIXL_OVER_TCP if name == "nixl" else {"UCX_TLS": "tcp"}
    with mock.patch.dict(os.environ, over_tcp if wire else {}):
        yield name


@pytest.fixture(scope="module")
def rank(name):
    return open_rank(name)


@contextlib.asynccontextmanager
async def linked(rank, started):
    (storage, transport), (process, lease, address) = rank, started
    memory = storage.memory.numpy()[:LEASED_BYTES]
    async with asyncio.timeout(120), connect(address) as channel:

        def read(triples, lease=lease):
            """Takes (source, target, length)."""
            return transport.read(Source(channel, lease, 0), Ranges(*np.array(triples).T))

        await read([(0, 0, PIECE)])
        memory[:] = 0
        yield SimpleNamespace(
            read=read, memory=memory, process=process, lease=lease, transport=transport
        )


@pytest.fixture(scope="module")
def shared_owner(name):
    with owner(name) as started:
        yield started


async def test_ranges_of_every_size_land_in_their_places_and_nowhere_else(name, rank, shared_owner):
    rng = np.random.default_rng(1)
    lengths = rng.permutation([1, 7, 8191, 8192, 3 << 20, *rng.integers(1, 5000, 1000)])
    targets = np.cumsum(lengths + 3) - lengths
    sources = rng.integers(0, LEASED_BYTES - lengths)
    expected = np.zeros_like(CONTENTS)
    for source, target, length in (triples := list(zip(sources, targets, lengths, strict=True))):
        expected[target : target + length] = CONTENTS[source : source + length]
    async with linked(rank, shared_owner) as link:
        await link.read(triples)
        assert np.array_equal(link.memory, expected)
        assert link.transport.name == name
        assert link.transport.reaches(link.lease.shards[0])
        assert link.transport.reaches(Shard()) == (name == "grpc")


async def test_reads_at_once_do_not_mix_even_if_their_owner_is_forgotten(rank, shared_owner):
    async with linked(rank, shared_owner) as link:
        reads = asyncio.gather(*(link.read(EVERYTHING[n::16]) for n in range(16)))
        await asyncio.sleep(0.002)
        link.transport.forget(owner_of(link.lease))
        await reads
        assert np.array_equal(link.memory, CONTENTS)


@pytest.mark.parametrize("moment", ["before", "during"])
async def test_nothing_lands_after_a_cancelled_read_has_ended(rank, shared_owner, moment):
    """The owner is stopped, and wakes only after the read has had time to end without it."""
    async with linked(rank, shared_owner) as link:
        read = asyncio.ensure_future(link.read(EVERYTHING * 8))
        while moment == "during" and not link.memory[::PIECE].any():  # noqa: ASYNC110
            await asyncio.sleep(0)
        os.kill(link.process.pid, signal.SIGSTOP)
        try:
            await asyncio.sleep(0.05)
            read.cancel()
            await asyncio.wait([read], timeout=0.2)
            if has_ended := read.done():
                link.memory[:] = 0
        finally:
            os.kill(link.process.pid, signal.SIGCONT)
        await asyncio.wait([read])
        if not has_ended:
            link.memory[:] = 0
        for _ in range(3):  # what the owner still had to send comes before these
            await link.read(EVERYTHING[:1])
            await asyncio.sleep(0.05)
        assert np.array_equal(link.memory[:PIECE], CONTENTS[:PIECE])
        assert not link.memory[PIECE:].any()


async def test_reading_from_an_owner_that_dies_fails(name, rank):
    async def read_on(link):
        for count in itertools.count():
            read = asyncio.ensure_future(link.read(EVERYTHING * 8))
            await asyncio.sleep(0.005)
            if not count:
                link.process.kill()
            await read

    with owner(name) as started:
        async with linked(rank, started) as link:
            with pytest.raises(HandoffError):
                await read_on(link)


@pytest.mark.parametrize(
    "death", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
async def test_an_owner_outlives_a_reader_that_dies_in_mid_read(
    name, rank, shared_owner, death, monkeypatch
):
    monkeypatch.delenv("UCX_PROTO_EMULATION_ENABLE", raising=False)  # it is the reader's choice
    await asyncio.to_thread(read_and_die, name, shared_owner, death)
    async with linked(rank, shared_owner) as link:
        await link.read(EVERYTHING)
        assert np.array_equal(link.memory, CONTENTS)
        assert link.process.is_alive()


def drop_connections(process, but_port):
    """Ours to that process, as the kernel does at the end of a long cut."""
    theirs = {connection.laddr for connection in psutil.Process(process.pid).net_connections("tcp")}
    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr in theirs and connection.raddr.port != but_port:
            with socket.socket(fileno=os.dup(connection.fd)) as copy:
                copy.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("name", ["nixl/tcp"], indirect=True)
async def test_a_pair_returns_to_nixl_after_losing_its_connection(name, monkeypatch):
    monkeypatch.setattr(selector, "_FIRST_BACKOFF_SECONDS", 0.01)
    storage, transports = open_rank_with_fallback(name)
    memory = storage.memory.numpy()[:LEASED_BYTES]

    async def read():
        memory[:], chosen = 0, reading.transport_for(lease)
        await reading.read(chosen, Source(channel, lease, 0), Ranges(*np.array(EVERYTHING).T))
        assert np.array_equal(memory, CONTENTS)
        return reading.or_fallback(chosen).name

    with owner(name) as (process, lease, address):
        reading = selector.TransportSelector(owner_of(lease), transports, timeout=60)
        async with asyncio.timeout(120), connect(address) as channel:
            assert await read() == name
            drop_connections(process, but_port=int(address.rpartition(":")[2]))
            assert await read() == "grpc"
            while await read() != name:
                pass


@pytest.mark.parametrize("name", ["nixl", "ucx"], indirect=True)
async def test_a_probe_needs_its_owner_and_none_of_the_ranks_memory(name, rank):
    storage, transport = rank
    storage.memory.zero_()
    with owner(name) as (process, lease, address):
        async with connect(address) as channel:
            await transport.probe(Source(channel, lease, 0), Span(7, 7 + PROBE_BYTES))
            assert not storage.memory.any()
            process.kill()
            process.join()
            with pytest.raises(HandoffError):
                await transport.probe(Source(channel, lease, 0), Span(0, 1))


@pytest.mark.parametrize(("devices", "is_reached"), [([], False), (["mlx5_0"], True)])
def test_nixl_tries_another_container_or_host_only_with_rdma(monkeypatch, devices, is_reached):
    monkeypatch.delenv("UCX_PROTO_EMULATION_ENABLE", raising=False)
    monkeypatch.setattr(machine, "rdma_devices", lambda: devices)
    _, transport = open_rank("nixl")
    transport.advertise(shard := Shard())
    assert transport.reaches(shard)
    contained = [require_program("unshare"), "--map-root-user", "--pid", "--fork", sys.executable]
    code = "from splitserve.common.device import machine; print(end=machine.ipc_domain())"
    shard.nixl.ipc_domain = subprocess.check_output([*contained, "-P", "-c", code], text=True)
    assert transport.reaches(shard) == is_reached


@pytest.mark.parametrize("name", ["ucx", "grpc"], indirect=True)  # NIXL's reads are one-sided
async def test_an_owner_that_sees_the_reads_keeps_them_inside_the_lease(rank, shared_owner):
    async with linked(rank, shared_owner) as link:
        with pytest.raises(HandoffError, match="outside the lease"):
            await link.read([(LEASED_BYTES - 1, 0, 2)])
        with pytest.raises(HandoffError, match="the lease has ended"):
            await link.read([(0, 0, 1)], Lease(id="other", shards=link.lease.shards))
        assert not link.memory.any()


async def test_a_handoff_between_block_sizes_gives_the_local_tokens(name, tiny):
    prompt, params = random_prompt(0, 150), SamplingParams(8, temperature=0)
    async with (
        local_worker("prefill", tiny, transport=name, max_batch_tokens=40) as (prefill, source),
        local_worker("decode", tiny, transport=name, block_size=8) as (decode, address),
        connect(address) as channel,
    ):
        request = DecodeRequest(
            prompt_token_ids=prompt,
            sampling=sampling_to_proto(params),
            prefill=PrefillTarget(address=source, always=True),
        )
        parts = [part async for part in DecodeClient(channel).decode(request)]
        await soon(lambda: not (blocks_held(prefill) or blocks_held(decode)))
    route = [part.route for part in parts if part.HasField("route")][-1]
    assert (route.prefill_worker, route.transport) == (prefill.id, name)
    [expected] = generate(make_engine(tiny), [(prompt, params)])
    assert [token for part in parts for token in part.token_ids] == expected.tokens[150:]


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ucxx", None)
    with pytest.raises(StartupError, match=r"--transport ucx needs.*'splitserve\[ucx\] @ URL'"):
        open_rank("ucx")
