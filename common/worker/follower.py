"""A rank other than its replica's leader. It decides nothing, and does as it is told, in order."""

import asyncio
from collections.abc import Awaitable
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec

from splitserve.common.rpc.channels import grpc_server
from splitserve.common.worker.commands import Command, Revoke, RunStep
from splitserve.common.worker.rank import Rank


async def follow(rank: Rank) -> None:
    """Until it is cancelled or a step fails."""
    follower = _Follower(rank)
    rank.channel.handler = follower.obey
    async with grpc_server(rank.host, 0, rank.services, rank.exchange_shards) as server:
        await server.set_serving(True)
        await follower.failure


class _Follower:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._compute = ThreadPoolExecutor(1, "compute", rank.engine.runner.device.activate)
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
                self._rank.engine.runner.follow(step.chunks, step.padded)
        except Exception as error:
            self._failure.set_exception(error)
