"""The ranks of one worker on this machine: this process is the first, and starts the others."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from splitserve.common.base.addresses import join_address, listen, split_address
from splitserve.common.base.errors import RankError
from splitserve.common.base.tasks import alongside
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.config.settings import RankSettings, Role, WorkerSettings
from splitserve.common.parallel.rendezvous import serving_rendezvous
from splitserve.common.spec.registry import read_spec
from splitserve.supervisor.child import Child, ask_all_to_stop, spawn


@dataclass(frozen=True, slots=True)
class Node:
    settings: WorkerSettings
    first_rank: int = 0
    rendezvous_token: str | None = field(default=None, repr=False)


@asynccontextmanager
async def running_node(role: Role, settings: WorkerSettings) -> AsyncIterator[Node]:
    """Interrupts the block if one of the other processes exits."""
    if settings.topology.size == 1:
        yield Node(settings)
        return
    checkpoint = Checkpoint.locate(settings.model, settings.revision)
    settings.topology.check(read_spec(checkpoint.read_json("config.json")))
    # Ranks that this process starts need no secret from the user to keep others out.
    token = secrets.token_hex(32) if settings.nnodes == 1 else None
    is_leader, leader = settings.node_rank == 0, settings.leader or "127.0.0.1:0"
    reserve_port = partial(listen, *split_address(leader), "--leader", host_flag="--leader")
    if is_leader:
        reserve_port().close()  # before the long download
    if settings.load_format != "random":
        await asyncio.to_thread(checkpoint.weight_files)
    if reserved := reserve_port() if is_leader else None:
        leader = join_address(*reserved.getsockname()[:2])
    # The folder and not the hub id, so that every rank gets the same commit.
    shared = {"model": str(checkpoint.folder), "revision": None, "leader": leader}
    shared["served_model_name"] = settings.served_model_name or settings.model
    settings = settings.model_copy(update=shared)

    def for_rank(rank: int) -> RankSettings:
        return RankSettings(**settings.model_dump(), role=role, rank=rank, rendezvous_token=token)

    first, *others = settings.topology.ranks_on(settings.node_rank, settings.nnodes)
    async with AsyncExitStack() as stack:
        children = [await stack.enter_async_context(spawn("rank", for_rank(n))) for n in others]
        stack.callback(ask_all_to_stop, children)
        if reserved:  # only now, as a process should not fork while gRPC's threads run
            reserved.close()
            await stack.enter_async_context(serving_rendezvous(*split_address(leader), token))
        async with alongside(*map(_watch, others, children)):
            yield Node(settings, first, token)


async def _watch(rank: int, child: Child) -> None:
    """A rank that ends well was dismissed by the leader, which this process will hear too."""
    if (reason := await child.last_words()) or child.process.returncode:
        raise RankError(f"rank {rank} has stopped: {reason or await child.exited()}")
