"""A replica of a worker, as its leader sees it: one scheduler, and ranks that follow it."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from splitserve.common.engine.loop import EngineLoop
from splitserve.common.engine.step import Chunk, StepSize
from splitserve.common.parallel.lockstep import Lockstep
from splitserve.common.tasks import together
from splitserve.common.telemetry.rates import Rate
from splitserve.common.transfer.handshake import VERSIONS, Credentials
from splitserve.common.transfer.reader import Receipt
from splitserve.common.worker.commands import Fetch, Grant, Propose, Revoke, RunStep
from splitserve.common.worker.rank import Rank
from splitserve.protos.v1.transfer_pb2 import Lease, Shard


class Worker:
    def __init__(self, rank: Rank) -> None:
        self.id = rank.worker_id
        self.rank = rank
        self.settings = settings = rank.settings
        self.engine = engine = rank.engine
        self.dp_rank = rank.mesh.partition.replica
        self.credentials = Credentials(VERSIONS, engine.identity.fingerprint, engine.identity)
        self.checksum_mismatches = 0
        self.read_rate = Rate()
        self.replica_addresses: list[str] = []
        self._shards: list[Shard] = []
        self._followers = rank.mesh.partition.replica_ranks[1:]
        self._leaders = range(0, settings.topology.size, settings.topology.replica_size)
        self._partners = [n for n in self._leaders if settings.ep and n != rank.mesh.rank]
        self._lockstep = Lockstep(self._partners, self._propose)
        self.loop = EngineLoop(
            engine, settings.step_timeout, settings.peer_timeout, self._lockstep, self._share
        )
        rank.channel.handler = self._hear

    async def meet(self, port: int) -> None:
        """Learns where every rank can be reached."""
        shards = await self.rank.exchange_shards(port)
        self.replica_addresses = [shards[leader].address for leader in self._leaders[1:]]
        self._shards = [shards[rank] for rank in self.rank.mesh.partition.replica_ranks]
        self._shards[0].ClearField("address")

    @contextmanager
    def lease(self, protocol_version: int) -> Iterator[Lease]:
        """It covers nothing until `grant` adds to it."""
        lease_id = secrets.token_hex(16)
        self.rank.leases.grant(lease_id)
        try:
            yield Lease(
                id=lease_id,
                owner_id=self.id,
                dp_rank=self.dp_rank,
                shards=self._shards,
                protocol_version=protocol_version,
                verify=self.settings.verify_transfers,
            )
        finally:
            self.rank.leases.revoke(lease_id)
            self.rank.channel.tell(self._followers, Revoke(lease_id))

    async def grant(self, lease: Lease, blocks: list[int], slots: list[int]) -> None:
        await self._ask_every_rank(Grant(lease.id, blocks, slots))

    async def fetch(self, command: Fetch) -> list[Receipt]:
        """However it ends, it ends only once no rank can write any more."""
        receipts = [receipt for receipt in await self._ask_every_rank(command) if receipt]
        self.checksum_mismatches += sum(receipt.mismatches for receipt in receipts)
        return receipts

    async def _ask_every_rank(self, command: Grant | Fetch) -> list[Receipt | None]:
        calls = [self.rank.channel.call(n, command, Receipt | None) for n in self._followers]
        return await together([*calls, self.rank.answer(command)])

    def _share(self, chunks: list[Chunk], padded: StepSize) -> None:
        self.rank.channel.tell(self._followers, RunStep(chunks, padded))

    def _propose(self, size: StepSize) -> None:
        self.rank.channel.tell(self._partners, Propose(self.rank.mesh.rank, size))

    def _hear(self, message: msgspec.Raw) -> None:
        proposal = msgspec.msgpack.decode(message, type=Propose)
        self._lockstep.receive(proposal.leader, proposal.size)
        self.loop.wake()
