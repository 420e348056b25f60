"""One process of a worker: its part of the model and the cache, and its ways to other workers."""

import asyncio
import os
import secrets
import socket
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from splitserve.common.engine.engine import Engine
from splitserve.common.engine.loading import load_engine
from splitserve.common.models.spec import KV
from splitserve.common.parallel.channel import Channel
from splitserve.common.parallel.mesh import Mesh, rendezvous
from splitserve.common.rpc.addresses import is_loopback, is_wildcard, join_address
from splitserve.common.rpc.channels import AddService
from splitserve.common.rpc.messages import layout_to_proto
from splitserve.common.settings import Role, WorkerSettings
from splitserve.common.transfer.leases import Leases
from splitserve.common.transfer.peers import Peers
from splitserve.common.transfer.reader import Reader, Receipt
from splitserve.common.transfer.selection import open_transports
from splitserve.common.transfer.service import TransferService
from splitserve.common.transfer.transport import Transport
from splitserve.common.worker.commands import Fetch, Grant
from splitserve.protos.v1.transfer_pb2 import Lease, Pool, Shard
from splitserve.protos.v1.transfer_pb2_grpc import add_TransferServicer_to_server


@dataclass(frozen=True, slots=True)
class Rank:
    worker_id: str
    role: Role
    settings: WorkerSettings
    mesh: Mesh
    channel: Channel
    pids: list[int]  # of all the worker's ranks
    engine: Engine
    transports: list[Transport]
    leases: Leases
    peers: Peers
    reader: Reader

    @property
    def services(self) -> dict[str, AddService]:
        transfers = TransferService(self.engine.storage, self.leases)
        return {"splitserve.v1.Transfer": partial(add_TransferServicer_to_server, transfers)}

    @property
    def host(self) -> str:
        """Where it serves gRPC. To peers a wildcard means the host of node 0."""
        host = self.settings.host
        unhelpful = is_wildcard(host) or is_loopback(host)
        return self.mesh.host if self.settings.node_rank and unhelpful else host

    async def exchange_shards(self, port: int) -> list[Shard]:
        """The last step of start-up: every rank says how it can be read."""
        states = {
            name: Pool(layout=layout_to_proto(pool.layout), offset=pool.offset)
            for name, pool in self.engine.storage.pools.items()
        }
        kv = states.pop(KV).layout
        shard = Shard(layout=kv, states=states, address=join_address(self.host, port))
        for transport in self.transports:
            transport.advertise(shard)
        every = await asyncio.to_thread(
            self.mesh.exchange, "shard", shard.SerializeToString(), bytes
        )
        return list(map(Shard.FromString, every))

    def answer(self, command: Grant | Fetch) -> Coroutine[Any, Any, Receipt | None]:
        if isinstance(command, Fetch):
            return self._fetch(command)
        # At once, so that it cannot come after the lease's end.
        self.leases.grant(command.lease_id, command.blocks, command.slots)
        return asyncio.sleep(0)

    async def _fetch(self, command: Fetch) -> Receipt:
        async with self.peers.use(command.address) as peer:
            return await self.reader.read(peer, Lease.FromString(command.lease), command.wanted)


@asynccontextmanager
async def running_rank(
    role: Role, settings: WorkerSettings, number: int, listener: socket.socket | None = None
) -> AsyncIterator[Rank]:
    """Interrupts the block if any other rank is lost. Slow work is on threads, so that signals and
    heartbeats are answered meanwhile.
    """
    mesh = await asyncio.to_thread(rendezvous, role, settings, number, listener)
    channel = Channel(number, mesh.host)
    own = f"{role}-{secrets.token_hex(6)}", os.getpid(), channel.address
    everyone = await asyncio.to_thread(mesh.exchange, "hello", own, tuple[str, int, str])
    [worker_id, *_], pids, addresses = map(list, zip(*everyone, strict=True))
    async with channel.open(worker_id, addresses, settings.peer_timeout):
        engine = await asyncio.to_thread(load_engine, settings, mesh)
        loopback_only = is_loopback(settings.host) and is_loopback(mesh.host)
        transports = await asyncio.to_thread(
            open_transports, settings, f"{worker_id}/{number}", engine.storage, loopback_only
        )
        reader = Reader(number, engine.storage, engine.ops, settings.verify_transfers)
        yield Rank(
            worker_id,
            role,
            settings,
            mesh,
            channel,
            pids,
            engine,
            transports,
            Leases(),
            Peers(transports),
            reader,
        )
