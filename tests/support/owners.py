"""A rank's memory and its Transfer service, with no model, in a process of its own."""

import asyncio
import contextlib
import multiprocessing
import os
import signal

import numpy as np

from splitserve.common.base.spans import Span
from splitserve.common.cache.layout import GroupLayout, PoolLayout
from splitserve.common.cache.storage import Storage
from splitserve.common.config.settings import WorkerSettings
from splitserve.common.rpc.channels import connect, grpc_server
from splitserve.common.spec.retention import FULL
from splitserve.common.transfer.factory import open_transports
from splitserve.common.transfer.leases import Leases
from splitserve.common.transfer.planner import Ranges
from splitserve.common.transfer.selector import TransportSelector
from splitserve.common.transfer.service import TransferService
from splitserve.common.transfer.transport import Source, owner_of
from splitserve.protos.v1.transfer_pb2 import Lease

_LAYOUT = PoolLayout(Span(0, 1), Span(0, 1), 64, 128, "float32")
_LEASED_BLOCKS = 256
LEASED_BYTES = _LEASED_BLOCKS * _LAYOUT.block_bytes  # 16 MiB
# Over shared memory a read needs nothing of its owner, and so could not be made to stall.
NIXL_OVER_TCP = {"UCX_TLS": "tcp", "UCX_PROTO_EMULATION_ENABLE": "y"}


def contents():
    return np.random.default_rng(0).integers(1, 256, LEASED_BYTES, np.uint8)


def open_rank(transport):
    storage, transports = open_rank_with_fallback(transport)
    return storage, transports[0]


def open_rank_with_fallback(transport):
    storage = Storage([GroupLayout(FULL, 64, {"kv": _LAYOUT})], [_LEASED_BLOCKS + 1])
    settings = WorkerSettings(model="none", transport=transport)
    return storage, open_transports(
        settings.transport, os.urandom(8).hex(), storage, loopback_only=True
    )


@contextlib.contextmanager
def owner(transport):
    """Yields its process, its lease and its address. It has withdrawn its memory once before."""
    forks = _forks()
    ours, theirs = forks.Pipe()
    process = forks.Process(target=_own, args=[transport, dict(os.environ), theirs])
    process.start()
    theirs.close()
    try:
        assert ours.poll(180)
        yield process, Lease.FromString(ours.recv_bytes()), ours.recv_bytes().decode()
    finally:
        process.kill()
        process.join()


def read_and_die(transport, started, death):
    """A reader in another process, which ends by that signal while the owner has its read to serve.

    The owner is stopped meanwhile, so that it meets the read and the closed connection together.
    """
    process, lease, address = started
    arguments = transport, dict(os.environ), process.pid, lease.SerializeToString(), address, death
    reader = _forks().Process(target=_read_and_die, args=arguments)
    reader.start()
    try:
        reader.join(180)
        assert reader.exitcode == -death
    finally:
        reader.kill()
        os.kill(process.pid, signal.SIGCONT)


def _forks():
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload([__name__])  # so that torch is imported once for them all
    return forks


def _read_and_die(name, environment, owner_pid, lease, address, death):
    async def read():
        async with connect(address) as channel:
            source, everything = Source(channel, lease, 0), np.array([[0], [0], [LEASED_BYTES]])
            await owner.read(owner.transport_for(lease), source, Ranges(*everything))
            os.kill(owner_pid, signal.SIGSTOP)
            again = owner.read(owner.transport_for(lease), source, Ranges(*everything))
            await asyncio.wait([asyncio.create_task(again)], timeout=0.2)
            os.kill(os.getpid(), death)

    os.environ.clear()
    os.environ.update(environment)
    lease = Lease.FromString(lease)
    owner = TransportSelector(owner_of(lease), open_rank_with_fallback(name)[1], timeout=60)
    asyncio.run(read())


def _own(name, environment, connection):
    async def serve():
        service = TransferService(storage, leases, [transport])
        services = [service]
        async with grpc_server("127.0.0.1", 0, services) as server:
            connection.send_bytes(lease.SerializeToString())
            connection.send_bytes(f"127.0.0.1:{server.port}".encode())
            await asyncio.to_thread(connection.poll, None)  # until the test's process has gone

    os.environ.clear()
    os.environ.update(environment)
    storage, transport = open_rank(name)
    transport.withdraw()
    storage.memory.numpy()[:LEASED_BYTES] = contents()
    lease, leases = Lease(id="lease", owner_id=str(os.getpid())), Leases()
    leases.grant(lease.id, [range(_LEASED_BLOCKS)])
    transport.advertise(lease.shards.add())
    asyncio.run(serve())
