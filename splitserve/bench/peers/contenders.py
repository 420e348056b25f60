"""The servers that race, and how each is started."""

import asyncio
import contextlib
import os
import shlex
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from splitserve.bench.peers.settings import RacedModel
from splitserve.common.base.addresses import listen
from splitserve.common.base.errors import RequestError, StartupError
from splitserve.common.base.resources import available_cores
from splitserve.load.endpoints import connected
from splitserve.load.settings import ServeSettings
from splitserve.supervisor.settings import StackSettings
from splitserve.supervisor.stack import running_stack

_START_SECONDS = 600
_STOP_SECONDS = 5
_POLL_SECONDS = 0.05
_LAST_BYTES = 400


@dataclass(frozen=True, slots=True, eq=False)
class Contender:
    engine: str
    start: Callable[[], AbstractAsyncContextManager[str]]  # yields its URL
    is_ours: bool = False
    batch: int | None = None

    @property
    def name(self) -> str:
        return self.engine if self.batch is None else f"{self.engine}, batch {self.batch}"


def stack_settings(model: RacedModel, **flags: Any) -> StackSettings:
    """On the CPU, where the peers run."""
    where = model.model_dump(include=set(RacedModel.model_fields)) | {"device": "cpu"}
    return StackSettings.model_validate(where | flags | {"http_port": 0, "grpc_port": 0})


def aggregated(model: RacedModel, batch: int | None = None, **flags: Any) -> Contender:
    flags |= {"max_batch_tokens": batch} if batch else {}
    start = partial(_running_ours, stack_settings(model, prefill=0, **flags))
    return Contender("splitserve aggregated", start, True, batch)


def disaggregated(model: RacedModel, batch: int | None = None, **flags: Any) -> Contender:
    flags |= {"max_batch_tokens": batch} if batch else {}
    start = partial(_running_ours, stack_settings(model, prefill=1, **flags))
    return Contender("splitserve 1 + 1", start, True, batch)


def peers(
    given: tuple[str, ...], batches: tuple[int, ...], model: str = "{model}"
) -> list[Contender]:
    """One for each batch size, of those whose command takes it."""
    return [
        Contender(name, partial(_running_peer, name, words, batch), batch=batch)
        for name, _, command in (peer.partition("=") for peer in given)
        for words in [[word.replace("{model}", model) for word in shlex.split(command)]]
        for batch in (batches if "{batch}" in command else [None])
    ]


def transformers(model: RacedModel) -> Contender:
    module = "splitserve.bench.peers.transformers_server"
    command = [sys.executable, "-P", "-m", module, "{port}", "{cores}", model.model]
    command += [model.revision] if model.revision else []
    return Contender("transformers", partial(_running_peer, "transformers", command, None))


def command_line(model: RacedModel, checkout: Path | None = None, *flags: str) -> Contender:
    """`splitserve up`, from this checkout or another."""
    command = [sys.executable, "-P", "-m", "splitserve", "up", model.model, "--device=cpu", *flags]
    command += ["--http-port={port}", "--grpc-port=0", f"--quantize={model.quantize}"]
    command += [f"--revision={model.revision}"] if model.revision else []
    name, variables = (
        str(checkout or "splitserve"),
        {"PYTHONPATH": str(checkout)} if checkout else {},
    )
    return Contender(name, partial(_running_peer, name, command, None, **variables), not checkout)


@contextlib.asynccontextmanager
async def _running_ours(settings: StackSettings) -> AsyncIterator[str]:
    async with running_stack(settings) as stack:
        assert stack.endpoints.http is not None
        yield stack.endpoints.http


@contextlib.asynccontextmanager
async def _running_peer(
    name: str, command: list[str], batch: int | None, **variables: str
) -> AsyncIterator[str]:
    with listen("127.0.0.1", 0, "--peer") as free:
        port = free.getsockname()[1]
    for field, value in {"{port}": port, "{cores}": available_cores(), "{batch}": batch}.items():
        command = [word.replace(field, str(value)) for word in command]
    with tempfile.TemporaryFile() as log:
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                env=os.environ | variables,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # so that its own children can be ended with it
            )
        except OSError as error:
            raise StartupError(f"cannot run {command[0]} for {name} ({error.strerror}).") from None
        try:
            if not await _comes_up(process, url := f"http://127.0.0.1:{port}"):
                log.seek(max(0, log.seek(0, os.SEEK_END) - _LAST_BYTES))
                said = log.read().decode(errors="replace").strip() or "nothing"
                raise StartupError(f"the peer {name} did not come up. It said: {said}")
            yield url
        finally:
            await _stop(process)


async def _stop(process: asyncio.subprocess.Process) -> None:
    """Gently at first, so that it takes along any children that have left its group."""
    try:
        with contextlib.suppress(ProcessLookupError, TimeoutError):
            process.terminate()
            await asyncio.wait_for(process.wait(), _STOP_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


async def _comes_up(process: asyncio.subprocess.Process, url: str) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_START_SECONDS):
            while process.returncode is None:
                with contextlib.suppress(RequestError):
                    async with connected(ServeSettings(url=url)):
                        return True
                await asyncio.sleep(_POLL_SECONDS)
    return False
