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
    engine, tables, failure = rank.engine, TableCopies(), Future[None]()
    recorder = StepRecorder(engine.runner.device, rank.mesh.rank)
    decoder = msgspec.msgpack.Decoder(Command)

    def handle(message: msgspec.Raw) -> Coroutine[Any, Any, object] | None:
        command: Command = decoder.decode(message)
        match command:
            case RunStep():
                step = partial(run, command, recorder.step(command.padded, command.profiled))
                engine.compute.submit(step).add_done_callback(report_failure)
            case MakeCopies():
                engine.compute.copy(command.copies)
            case Revoke():
                rank.leases.revoke(command.lease_id)
            case _:
                return rank.answer(command)
        return None

    def run(step: RunStep, recording: AbstractContextManager[object]) -> None:
        with recording:
            engine.runner.follow(step.whole_chunks(tables), step.padded)

    def report_failure(step: Future[None]) -> None:
        if (error := step.exception()) and not failure.done():
            failure.set_exception(error)

    rank.channel.handler = handle
    async with grpc_server(rank.host, 0, [rank.transfer_service()], rank.exchange_shards) as server:
        await server.set_serving(True)
        with draining_on_sigterm(rank.ask_to_drain):
            await asyncio.wrap_future(failure)
