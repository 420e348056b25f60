"""One process of a worker: its part of the model and the cache, and its ways to other workers."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from splitserve.common.base.addresses import is_loopback, is_wildcard, join_address
from splitserve.common.base.errors import StartupError
from splitserve.common.base.tasks import alongside
from splitserve.common.config.settings import Role, WorkerSettings
from splitserve.common.disk.folder import Contents, Folder
from splitserve.common.disk.pages import DiskPages, problem_of
from splitserve.common.engine.engine import Engine
from splitserve.common.engine.loading import load_engine
from splitserve.common.engine.model_source import StagedWeights
from splitserve.common.parallel.channel import Channel, Inbox
from splitserve.common.parallel.mesh import Mesh, join_mesh
from splitserve.common.transfer.factory import open_transports
from splitserve.common.transfer.leases import Leases
from splitserve.common.transfer.mappings import MemoryUsers
from splitserve.common.transfer.offered_tensors import OfferReader
from splitserve.common.transfer.peers import Peers
from splitserve.common.transfer.reader import Reader, ReadResult
from splitserve.common.transfer.service import TransferService
from splitserve.common.transfer.transport import Transport
from splitserve.common.wire.catalog import offers_in
from splitserve.common.wire.messages import layout_to_proto
from splitserve.common.worker.commands import (
    AskToDrain,
    Call,
    CaptureFile,
    ConfirmWeights,
    DropWeights,
    Fetch,
    LoadAdapter,
    OfFiles,
    ReadFiles,
    ReleaseMemory,
    RestoreMemory,
    Staged,
    StageWeights,
    SwitchWeights,
    WriteFile,
)
from splitserve.protos.v1.transfer_pb2 import Lease, Shard

T = TypeVar("T")


class Disk(NamedTuple):
    folder: Folder
    contents: Contents  # at the start
    pages: DiskPages


@dataclass(frozen=True, slots=True)
class Rank:
    worker_id: str
    role: Role  # that it started with
    settings: WorkerSettings
    mesh: Mesh
    channel: Channel
    pids: list[int]  # of all the worker's ranks
    engine: Engine
    transports: list[Transport]
    peers: Peers
    reader: Reader
    offers: OfferReader
    disk: Disk | None = None
    leases: Leases = field(default_factory=Leases)
    users: MemoryUsers = field(default_factory=MemoryUsers)
    _shard: Shard = field(default_factory=Shard)
    _staged: list[StagedWeights] = field(default_factory=list)  # at most one

    def transfer_service(self) -> TransferService:
        return TransferService(self.engine.storage, self.leases, self.transports, self.users)

    @property
    def leaders(self) -> range:
        """The first ranks of all the worker's replicas."""
        return range(0, self.settings.topology.size, self.settings.topology.replica_size)

    @property
    def host(self) -> str:
        """Where it serves gRPC. To peers a wildcard means the host of node 0."""
        host = self.settings.host
        unhelpful = is_wildcard(host) or is_loopback(host)
        return self.mesh.host if self.settings.node_rank and unhelpful else host

    async def exchange_shards(self, port: int) -> list[Shard]:
        """The last step of start-up: every rank says how it can be read."""
        self._shard.address = join_address(self.host, port)
        for name, pool in self.engine.storage.pools.items():
            self._shard.pools[name].layout.CopyFrom(layout_to_proto(pool.layout))
            self._shard.pools[name].offset = pool.offset
        every = await asyncio.to_thread(self.mesh.exchange, "shard", self._advertise(), bytes)
        return list(map(Shard.FromString, every))

    def ask_to_drain(self) -> None:
        """For any rank but 0. A worker drains as a whole, whichever process got the signal."""
        self.channel.send([0], AskToDrain())

    def answer(self, command: Call) -> Coroutine[Any, Any, object]:
        match command:
            case Fetch():
                return self._fetch(command)
            case ReadFiles() | CaptureFile() | WriteFile():
                return self._use_disk(command)
            case ReleaseMemory():
                return self._release_memory()
            case RestoreMemory():
                return self._restore_memory()
            case LoadAdapter():
                return self._load_adapter(command)
            case StageWeights():
                return self._stage_weights(command.source)
            case ConfirmWeights():
                return self._confirm_weights()
            case SwitchWeights():
                return self._switch_weights(command)
            case DropWeights():
                return self._drop_weights()
        # At once, so that it cannot come after the lease's end.
        self.leases.grant(command.lease_id, command.blocks)
        return self.engine.compute.copied()

    async def _fetch(self, command: Fetch) -> ReadResult:
        await self.engine.compute.copied()
        async with self.peers.use(command.address) as peer:
            return await self.reader.read(peer, Lease.FromString(command.lease), command.mappings)

    async def _use_disk(self, command: OfFiles) -> object:
        assert self.disk is not None
        if isinstance(command, WriteFile):
            return await self.disk.pages.write(command.unfinished)
        await self.engine.compute.copied()
        if isinstance(command, ReadFiles):
            return await self.disk.pages.read(command.mappings)
        await self.disk.pages.capture(command.mapping)
        return None

    async def _load_adapter(self, command: LoadAdapter) -> list[str] | str:
        engine, seconds = self.engine, self.settings.step_timeout
        try:
            async with asyncio.timeout(seconds):
                staged = await asyncio.to_thread(engine.runner.adapters.stage, command.adapter)
        except StartupError as error:
            return str(error)
        except TimeoutError:
            return f"its files took over {seconds:g} s to read (--step-timeout)."
        install = partial(engine.install_adapter, command.slot, staged)
        await asyncio.wrap_future(engine.compute.submit(install))
        return staged.unread

    async def _stage_weights(self, source: str) -> Staged:
        engine = self.engine
        await self._drop_weights()
        try:
            offers = offers_in(source)
            files = await self.offers.open(offers) if offers else source
            staged = await asyncio.to_thread(engine.source.stage, files, engine.info.identity)
        except StartupError as error:
            return Staged(problem=str(error))
        self._staged.append(staged)
        return Staged(staged.identity)

    async def _confirm_weights(self) -> Staged:
        try:
            if self._staged[0].model is None:
                await asyncio.to_thread(self._staged[0].confirm)
        except StartupError as error:
            return Staged(problem=str(error))
        return Staged()

    async def _switch_weights(self, command: SwitchWeights) -> None:
        switch = partial(self.engine.switch_weights, self._staged.pop(), command.identity)
        await asyncio.wrap_future(self.engine.compute.submit(switch))
        await self._drop_weights()

    async def _drop_weights(self) -> None:
        await asyncio.to_thread(self._staged.clear)
        await self.offers.close()

    async def _release_memory(self) -> None:
        def work() -> None:
            for transport in self.transports:
                transport.withdraw()
            self.engine.give_back_cache()

        await self.users.recall(self.settings.peer_timeout)
        await asyncio.wrap_future(self.engine.compute.submit(work))

    async def _restore_memory(self) -> bytes:
        await asyncio.wrap_future(self.engine.compute.submit(self.engine.take_back_cache))
        return await asyncio.wrap_future(self.engine.compute.submit(self._advertise))

    def _advertise(self) -> bytes:
        for transport in self.transports:
            transport.advertise(self._shard)
        return self._shard.SerializeToString()


@asynccontextmanager
async def running_rank(
    role: Role, settings: WorkerSettings, number: int, rendezvous_token: str | None = None
) -> AsyncIterator[Rank]:
    """Interrupts the block if any other rank is lost. Slow work is on threads, so that signals and
    heartbeats are answered meanwhile.
    """
    mesh = await asyncio.to_thread(join_mesh, role, settings, number, rendezvous_token)
    channel = Channel(number, mesh.host)
    own = f"{role}-{secrets.token_hex(6)}", os.getpid(), channel.address
    everyone = await asyncio.to_thread(mesh.exchange, "hello", own, tuple[str, int, Inbox])
    [worker_id, *_], pids, addresses = map(list, zip(*everyone, strict=True))
    async with channel.open(addresses, settings.peer_timeout):
        if settings.disk_cache is not None:  # so that a mistake shows before the weights load
            await _on_disk(settings, Folder(settings.disk_cache).make_private)
        engine = await asyncio.to_thread(load_engine, settings, mesh)
        if role == "decode" and not mesh.partition.rank_in_replica:
            await asyncio.to_thread(engine.info.vocabulary.prepare)
        loopback_only = is_loopback(settings.host) and is_loopback(mesh.host)
        transports = await asyncio.to_thread(
            open_transports,
            settings.transport,
            f"{worker_id}/{number}",
            engine.storage,
            loopback_only,
        )
        reader = Reader(number, engine.storage, engine.ops, settings.verify_transfers)
        offers = OfferReader(settings.transport, loopback_only, settings.peer_timeout)
        disk = await _open_disk(settings, engine, mesh)
        peers = Peers(transports, settings.peer_timeout)
        async with alongside(peers.sweep()):
            yield Rank(
                worker_id,
                role,
                settings,
                mesh,
                channel,
                pids,
                engine,
                transports,
                peers,
                reader,
                offers,
                disk,
            )


async def _open_disk(settings: WorkerSettings, engine: Engine, mesh: Mesh) -> Disk | None:
    if settings.disk_cache is None:
        return None
    folder, rank = Folder(settings.disk_cache), mesh.partition.rank_in_replica
    contents = await _on_disk(settings, folder.scan)
    pages = DiskPages(folder.path, engine.info.layouts, rank, engine.storage, engine.ops)
    return Disk(folder, contents, pages)


async def _on_disk(settings: WorkerSettings, work: Callable[[], T]) -> T:
    try:
        async with asyncio.timeout(settings.step_timeout):
            return await asyncio.to_thread(work)
    except OSError as error:
        cause = problem_of(error)
        raise StartupError(f"--disk-cache: cannot use {settings.disk_cache} ({cause}).") from None
