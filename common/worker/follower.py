"""A rank other than the leader. It decides nothing, and does as it is told, in order."""

import asyncio
import contextlib
from collections.abc import Awaitable
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec

from splitserve.common.parallel.channel import Dismissed
from splitserve.common.rpc.addresses import is_loopback, is_wildcard, join_address
from splitserve.common.rpc.channels import grpc_server
from splitserve.common.settings import RankSettings
from splitserve.common.worker.commands import Command, Revoke, RunStep
from splitserve.common.worker.rank import Rank, running_rank


async def follow(settings: RankSettings) -> None:
    """Until the leader stops."""
    with contextlib.suppress(Dismissed):
        async with running_rank(settings.role, settings, settings.rank) as rank:
            follower = _Follower(rank)
            rank.channel.handler = follower.obey
            host = _serving_host(settings, rank)
            async with grpc_server(host, 0, rank.services) as server:
                await server.set_serving(True)
                await rank.exchange_shards(join_address(host, server.port))
                await follower.failure


def _serving_host(settings: RankSettings, rank: Rank) -> str:
    """Readers take a wildcard to mean the leader's host, which it is only on the leader's node."""
    unhelpful = is_wildcard(settings.host) or is_loopback(settings.host)
    return rank.mesh.host if settings.node_rank and unhelpful else settings.host


class _Follower:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._compute = ThreadPoolExecutor(1, "compute")
        self._decoder = msgspec.msgpack.Decoder(Command)
        self._failure: Future[None] = Future()
        self.failure = asyncio.wrap_future(self._failure)

    def obey(self, message: msgspec.Raw) -> Awaitable[object] | None:
        command: Command = self._decoder.decode(message)
        match command:
            case RunStep():
                self._compute.submit(self._run, command)
            case Revoke():
                self._rank.leases.revoke(command.lease_id)
            case _:
                return self._rank.answer(command)
        return None

    def _run(self, step: RunStep) -> None:
        try:
            if not self._failure.done():
                self._rank.engine.runner.forward(step.chunks)
        except Exception as error:
            self._failure.set_exception(error)
