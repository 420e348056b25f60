"""A rank's memory and its Transfer service, with no model, in a process of its own."""

import asyncio
import contextlib
import multiprocessing
import os
from functools import partial

import numpy as np

from splitserve.common.cache.layout import PoolLayout
from splitserve.common.cache.storage import Storage
from splitserve.common.models.spec import KV
from splitserve.common.rpc.channels import grpc_server
from splitserve.common.settings import WorkerSettings
from splitserve.common.spans import Span
from splitserve.common.transfer.leases import Leases
from splitserve.common.transfer.selection import open_transports
from splitserve.common.transfer.service import TransferService
from splitserve.protos.v1.transfer_pb2 import Lease
from splitserve.protos.v1.transfer_pb2_grpc import add_TransferServicer_to_server

_LAYOUT = PoolLayout(Span(0, 1), Span(0, 1), 64, 128, "float32")
_LEASED_BLOCKS = 256
LEASED_BYTES = _LEASED_BLOCKS * _LAYOUT.block_bytes  # 16 MiB


def contents():
    return np.random.default_rng(0).integers(1, 256, LEASED_BYTES, np.uint8)


def open_rank(transport):
    storage = Storage({KV: _LAYOUT}, _LEASED_BLOCKS + 1)
    settings = WorkerSettings(model="none", transport=transport)
    return storage, open_transports(settings, os.urandom(8).hex(), storage, loopback_only=True)[0]


@contextlib.contextmanager
def owner(transport):
    """Yields its process, its lease and its address. It has withdrawn its memory once before."""
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload([__name__])  # so that torch is imported once for them all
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


def _own(name, environment, connection):
    async def serve():
        service = TransferService(storage, leases, [transport])
        services = {"splitserve.v1.Transfer": partial(add_TransferServicer_to_server, service)}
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
    leases.grant(lease.id, range(_LEASED_BLOCKS))
    transport.advertise(lease.shards.add())
    asyncio.run(serve())
