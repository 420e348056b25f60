"""A replica of a worker, as its leader sees it: one scheduler, and ranks that follow it."""

import secrets
import tempfile
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from splitserve.common.base.tasks import together
from splitserve.common.cache.copies import Copy
from splitserve.common.engine.lockstep import Lockstep
from splitserve.common.engine.loop import EngineLoop, Followers
from splitserve.common.runner.block_tables import TableRows
from splitserve.common.runner.phases import Capture, Shot
from splitserve.common.scheduler.step import Chunk, StepSize
from splitserve.common.telemetry.rates import Rate
from splitserve.common.transfer.reader import Receipt
from splitserve.common.wire.handshake import VERSIONS, Credentials
from splitserve.common.worker.commands import (
    AskToDrain,
    Call,
    Control,
    Fetch,
    GiveBack,
    Grant,
    LeaderCommand,
    MakeCopies,
    Propose,
    Revoke,
    RunStep,
    TakeBack,
)
from splitserve.common.worker.lifecycle import Lifecycle
from splitserve.common.worker.rank import Rank
from splitserve.protos.v1.transfer_pb2 import Lease, Shard
from splitserve.protos.v1.worker_pb2 import ControlRequest, Totals


class _Followers(Followers):
    def __init__(self, rank: Rank) -> None:
        self.ranks = rank.mesh.partition.replica_ranks[1:]
        self._channel = rank.channel
        self._sent = TableRows(rank.engine.scheduler.config.max_running)

    def run(self, chunks: list[Chunk], padded: StepSize, shot: Shot | None) -> None:
        if self.ranks:
            self._channel.tell(self.ranks, RunStep.of(chunks, self._sent, padded, shot))

    def copy(self, copies: list[Copy]) -> None:
        self._channel.tell(self.ranks, MakeCopies(copies))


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
        self.totals = Totals()  # those that the engine does not keep
        self.replica_addresses: list[str] = []
        self._shards: list[Shard] = []
        self._epoch = 0
        self._followers = _Followers(rank)
        self._leaders = range(0, settings.topology.size, settings.topology.replica_size)
        self._partners = [n for n in self._leaders if settings.ep and n != rank.mesh.rank]
        self._lockstep = Lockstep(self._partners, self._propose)
        self.loop = EngineLoop(
            engine,
            settings.step_timeout,
            settings.peer_timeout,
            self._lockstep,
            self._followers,
            rank.mesh.rank,
        )
        self.lifecycle = Lifecycle(rank, self.loop, self._give_back, self._take_back)
        rank.channel.handler = self._hear
        self.captures = 0
        if settings.profile_dir:
            self.profile()

    def profile(self, steps: int = 0, number: int = 0) -> Path:
        """Raises `OSError` if it could not write there. No caller can choose the folder."""
        self.captures = number or self.captures + 1
        root = self.settings.profile_dir or Path(tempfile.gettempdir())
        folder = root.absolute() / f"{self.id}-{self.captures}"
        folder.mkdir(parents=True, exist_ok=True)
        self.loop.capture = Capture(folder, steps or self.settings.profile_steps)
        return folder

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
                epoch=self._epoch,
                shards=self._shards,
                protocol_version=protocol_version,
                drafter=self.engine.drafter_fingerprint,
                verify=self.settings.verify_transfers,
            )
        finally:
            self.rank.leases.revoke(lease_id)
            self.rank.channel.tell(self._followers.ranks, Revoke(lease_id))

    async def grant(self, lease: Lease, blocks: list[int], slots: list[int]) -> None:
        await self._ask_every_rank(Grant(lease.id, blocks, slots), None)

    async def fetch(self, command: Fetch) -> list[Receipt]:
        """However it ends, it ends only once no rank can write any more."""
        receipts: list[Receipt] = await self._ask_every_rank(command, Receipt)
        self.checksum_mismatches += sum(receipt.mismatches for receipt in receipts)
        return receipts

    async def _give_back(self) -> None:
        await self._ask_every_rank(GiveBack(), None)

    async def _take_back(self) -> None:
        shards = self._shards or [Shard()] * (1 + len(self._followers.ranks))
        commands = [TakeBack(shard.SerializeToString()) for shard in shards]
        self._shards = list(map(Shard.FromString, await self._ask_each_rank(commands, bytes)))
        self._epoch += 1

    async def _ask_every_rank(self, command: Call, answer: Any) -> list[Any]:
        return await self._ask_each_rank([command] * (1 + len(self._followers.ranks)), answer)

    async def _ask_each_rank(self, commands: Sequence[Call], answer: Any) -> list[Any]:
        self.loop.issue_copies()
        own, *theirs = commands
        calls = map(partial(self.rank.channel.call, answer=answer), self._followers.ranks, theirs)
        return await together([self.rank.answer(own), *calls])

    def _propose(self, size: StepSize) -> None:
        self.rank.channel.tell(self._partners, Propose(self.rank.mesh.rank, size))

    def _hear(self, message: msgspec.Raw) -> Coroutine[Any, Any, None] | None:
        command: LeaderCommand = msgspec.msgpack.decode(message, type=LeaderCommand)
        match command:
            case Propose():
                self._lockstep.receive(command.leader, command.size)
                self.loop.wake()
            case AskToDrain():
                self.lifecycle.ask_to_drain()
            case Control():
                return self.lifecycle.apply(ControlRequest.FromString(command.request))
        return None
