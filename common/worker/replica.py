"""The ranks of one replica, as their leader directs them."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from splitserve.common.base.errors import HandoffError, InvalidRequestError
from splitserve.common.base.tasks import together
from splitserve.common.cache.pool import Copy
from splitserve.common.checkpoint.adapter import Adapter
from splitserve.common.disk.pages import FileMapping
from splitserve.common.engine.loop import FollowerRanks
from splitserve.common.parallel.channel import Channel
from splitserve.common.runner.block_tables import TableRows
from splitserve.common.runner.phases import ProfiledStep
from splitserve.common.scheduler.step import Chunk, StepSize
from splitserve.common.transfer.pairing import BlockMapping
from splitserve.common.transfer.reader import ReadResult
from splitserve.common.worker.commands import (
    Call,
    CaptureFile,
    Fetch,
    Grant,
    LoadAdapter,
    MakeCopies,
    ReadFiles,
    ReleaseMemory,
    RestoreMemory,
    Revoke,
    RunStep,
    WriteFile,
)
from splitserve.common.worker.rank import Rank
from splitserve.protos.v1.transfer_pb2 import Lease, Shard


class StepBroadcast(FollowerRanks):
    """Has the other ranks run the steps and copies that the leader runs."""

    def __init__(self, channel: Channel, ranks: Sequence[int], max_tables: int) -> None:
        self._channel = channel
        self._ranks = ranks
        self._sent = TableRows(max_tables)

    def run(self, chunks: list[Chunk], padded: StepSize, profiled: ProfiledStep | None) -> None:
        if self._ranks:
            self._channel.send(self._ranks, RunStep.of(chunks, self._sent, padded, profiled))

    def copy(self, copies: list[Copy]) -> None:
        self._channel.send(self._ranks, MakeCopies(copies))


class Replica:
    """What every rank must do to its part: lend its cache, fill it or give it back, and so on."""

    def __init__(self, leader: Rank, issue_copies: Callable[[], None]) -> None:
        self.worker_id = leader.worker_id
        self.leases = leader.leases
        self.is_suspended = False
        self.leader_addresses: list[str] = []  # of all the worker's replicas
        self._leader = leader
        self._ranks = leader.mesh.partition.replica_ranks
        self._epoch = 0
        self._issue_copies = issue_copies
        self._shards: list[Shard] = []

    async def exchange_shards(self, port: int) -> None:
        """Learns where every rank can be reached."""
        shards = await self._leader.exchange_shards(port)
        self.leader_addresses = [shard.address for shard in shards[:: len(self._ranks)]]
        self._shards = [shards[rank] for rank in self._ranks]

    @contextmanager
    def lease(self, protocol_version: int) -> Iterator[Lease]:
        """It covers nothing until `grant` adds to it."""
        if self.is_suspended:
            raise HandoffError(f"{self.worker_id} is suspended")
        lease = Lease(
            id=secrets.token_hex(16),
            owner_id=self.worker_id,
            dp_rank=self._leader.mesh.partition.replica,
            epoch=self._epoch,
            shards=self._shards,
            protocol_version=protocol_version,
            drafter=self._leader.engine.info.drafter_fingerprint,
            verify=self._leader.settings.verify_transfers,
        )
        lease.shards[0].ClearField("address")  # the reader has reached this rank already
        self.leases.grant(lease.id)
        try:
            yield lease
        finally:
            self.leases.revoke(lease.id)
            self._leader.channel.send(self._ranks[1:], Revoke(lease.id))

    async def grant(self, lease: Lease, blocks: list[list[int]]) -> None:
        await self.ask_every_rank(Grant(lease.id, blocks), None)

    async def fetch(
        self, address: str, lease: Lease, mappings: list[BlockMapping]
    ) -> list[ReadResult]:
        """However it ends, it ends only once no rank can write any more."""
        command = Fetch(address, lease.SerializeToString(), mappings)
        return await self.ask_every_rank(command, ReadResult)

    async def read_files(self, mappings: list[FileMapping]) -> dict[str, str]:
        answers = await self.ask_every_rank(ReadFiles(mappings), dict[str, str])
        return {name: problem for answer in answers for name, problem in answer.items()}

    async def capture_file(self, mapping: FileMapping) -> None:
        await self.ask_every_rank(CaptureFile(mapping), None)

    async def write_file(self, unfinished: str) -> str:
        return str(max(await self.ask_every_rank(WriteFile(unfinished), str)))

    async def load_adapter(self, adapter: Adapter, slot: int) -> None:
        answers = await self.ask_every_rank(LoadAdapter(adapter, slot), list[str] | str)
        problem = next((answer for answer in answers if isinstance(answer, str)), None)
        if not problem and (unread := set(answers[0]).intersection(*answers)):
            settings = self._leader.settings
            problem = f"it adapts {min(unread)}, which this model lacks"
            problem += ", or --lora-target-modules leaves out" * bool(settings.lora_target_modules)
            problem += ", or --ep deals out to other replicas" * settings.ep + "."
        if problem:
            raise InvalidRequestError("model", f"the adapter cannot be used: {problem}")

    async def release_memory(self) -> None:
        await self.ask_every_rank(ReleaseMemory(), None)

    async def restore_memory(self) -> None:
        shards = await self.ask_every_rank(RestoreMemory(), bytes)
        self._shards = list(map(Shard.FromString, shards))
        self._epoch += 1

    async def ask_every_rank(self, command: Call, answer: Any) -> list[Any]:
        self._issue_copies()
        calls = (self._leader.channel.call(rank, command, answer) for rank in self._ranks[1:])
        return await together([self._leader.answer(command), *calls])
