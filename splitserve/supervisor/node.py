"""The ranks of one worker on this machine: this process is the first, and starts the others."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.errors import RankError
from splitserve.common.models.registry import read_spec
from splitserve.common.rpc.addresses import join_address, listen, split_address
from splitserve.common.settings import RankSettings, Role, WorkerSettings
from splitserve.common.tasks import alongside
from splitserve.supervisor.child import Child, ask_all_to_stop, spawn


@dataclass(frozen=True, slots=True)
class Node:
    settings: WorkerSettings
    first_rank: int = 0
    listener: socket.socket | None = None  # for the rendezvous, on node 0


@asynccontextmanager
async def running_node(role: Role, settings: WorkerSettings) -> AsyncIterator[Node]:
    """Interrupts the block if one of the other processes exits."""
    if settings.topology.size == 1:
        yield Node(settings)
        return
    checkpoint = Checkpoint.locate(settings.model, settings.revision)
    settings.topology.check(read_spec(checkpoint.read_json("config.json")))
    leader, listener = settings.leader, None
    if settings.node_rank == 0:
        host, port = split_address(leader) if leader else ("127.0.0.1", 0)
        listener = listen(host, port, "--leader", host_flag="--leader")
        leader = join_address(*listener.getsockname()[:2])
    if settings.load_format != "random":
        await asyncio.to_thread(checkpoint.weight_files)
    # The folder and not the hub id, so that every rank gets the same commit.
    shared = {"model": str(checkpoint.folder), "revision": None, "leader": leader}
    shared["served_model_name"] = settings.served_model_name or settings.model
    settings = settings.model_copy(update=shared)

    def for_rank(rank: int) -> RankSettings:
        return RankSettings(**settings.model_dump(), role=role, rank=rank)

    first, *others = settings.topology.ranks_on(settings.node_rank, settings.nnodes)
    async with AsyncExitStack() as stack:
        children = [await stack.enter_async_context(spawn("rank", for_rank(n))) for n in others]
        stack.callback(ask_all_to_stop, children)
        async with alongside(*map(_watch, others, children)):
            yield Node(settings, first, listener)


async def _watch(rank: int, child: Child) -> None:
    """A rank that ends well was dismissed by the leader, which this process will hear too."""
    if (reason := await child.last_words()) or child.process.returncode:
        raise RankError(f"rank {rank} has stopped: {reason or await child.exited()}")
