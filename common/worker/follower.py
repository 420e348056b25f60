"""A rank other than its replica's leader. It decides nothing, and does as it is told, in order."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import msgspec

from splitserve.common.base.signals import draining_on_sigterm
from splitserve.common.rpc.channels import grpc_server
from splitserve.common.runner.block_tables import TableCopies
from splitserve.common.runner.recorder import StepRecorder
from splitserve.common.worker.commands import Command, MakeCopies, Revoke, RunStep
from splitserve.common.worker.rank import Rank


async def follow(rank: Rank) -> None:
    """Until it is cancelled or a step fails."""
    follower = _Follower(rank)
    rank.channel.handler = follower.handle
    async with grpc_server(rank.host, 0, [rank.transfer_service()], rank.exchange_shards) as server:
        await server.set_serving(True)
        with draining_on_sigterm(rank.ask_to_drain):
            await follower.failure


class _Follower:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._recorder = StepRecorder(rank.engine.runner.device, rank.mesh.rank)
        self._decoder = msgspec.msgpack.Decoder(Command)
        self._tables = TableCopies()
        self._failure: Future[None] = Future()
        self.failure = asyncio.wrap_future(self._failure)

    def handle(self, message: msgspec.Raw) -> Coroutine[Any, Any, object] | None:
        command: Command = self._decoder.decode(message)
        engine = self._rank.engine
        match command:
            case RunStep():
                step = partial(
                    self._run, command, self._recorder.step(command.padded, command.profiled)
                )
                engine.compute.submit(step).add_done_callback(self._check)
            case MakeCopies():
                engine.compute.copy(command.copies)
            case Revoke():
                self._rank.leases.revoke(command.lease_id)
            case _:
                return self._rank.answer(command)
        return None

    def _run(self, step: RunStep, recording: AbstractContextManager[object]) -> None:
        with recording:
            self._rank.engine.runner.follow(step.whole_chunks(self._tables), step.padded)

    def _check(self, step: Future[None]) -> None:
        if (error := step.exception()) and not self._failure.done():
            self._failure.set_exception(error)
