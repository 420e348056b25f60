"""A worker, as its leader sees it: one scheduler, and ranks that follow it."""

import secrets
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from splitserve.common.engine.loop import EngineLoop
from splitserve.common.engine.step import Chunk
from splitserve.common.settings import Role, WorkerSettings
from splitserve.common.tasks import together
from splitserve.common.transfer.handshake import VERSIONS, Credentials
from splitserve.common.transfer.reader import Receipt
from splitserve.common.worker.commands import Fetch, Grant, Revoke, RunStep
from splitserve.common.worker.rank import Rank, running_rank
from splitserve.protos.v1.transfer_pb2 import Lease, Shard


class Worker:
    def __init__(
        self, role: Role, settings: WorkerSettings, rank: Rank, shards: list[Shard]
    ) -> None:
        self.id = rank.worker_id
        self.role = role
        self.settings = settings
        self.rank = rank
        self.engine = engine = rank.engine
        self.loop = EngineLoop(engine, settings.step_timeout, settings.peer_timeout, self._share)
        self.credentials = Credentials(VERSIONS, engine.identity.fingerprint, engine.identity)
        self.checksum_mismatches = 0
        self._shards = shards
        self._followers = range(1, len(shards))

    @contextmanager
    def lease(self, protocol_version: int) -> Iterator[Lease]:
        """It covers no block until `grant` adds some."""
        lease_id = secrets.token_hex(16)
        self.rank.leases.grant(lease_id, [])
        try:
            yield Lease(
                id=lease_id,
                owner_id=self.id,
                shards=self._shards,
                protocol_version=protocol_version,
                verify=self.settings.verify_transfers,
            )
        finally:
            self.rank.leases.revoke(lease_id)
            self.rank.channel.tell(self._followers, Revoke(lease_id))

    async def grant(self, lease: Lease, blocks: list[int]) -> None:
        await self._ask_every_rank(Grant(lease.id, blocks))

    async def fetch(self, command: Fetch) -> list[Receipt]:
        """However it ends, it ends only once no rank can write any more."""
        receipts = [receipt for receipt in await self._ask_every_rank(command) if receipt]
        self.checksum_mismatches += sum(receipt.mismatches for receipt in receipts)
        return receipts

    async def _ask_every_rank(self, command: Grant | Fetch) -> list[Receipt | None]:
        calls = [self.rank.channel.call(n, command, Receipt | None) for n in self._followers]
        return await together([*calls, self.rank.answer(command)])

    def _share(self, chunks: list[Chunk]) -> None:
        if self._followers:
            self.rank.channel.tell(self._followers, RunStep(chunks))


@asynccontextmanager
async def running_worker(
    role: Role, settings: WorkerSettings, listener: socket.socket | None = None
) -> AsyncIterator[Worker]:
    """`listener` is where the other ranks, if there are any, will look for this one."""
    async with running_rank(role, settings, 0, listener) as rank:
        yield Worker(role, settings, rank, await rank.exchange_shards())
