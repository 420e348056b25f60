"""One service as a child process."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass

from splitserve.common.base.addresses import Endpoints
from splitserve.common.base.errors import StartupError
from splitserve.common.base.signals import STOP_SIGNAL
from splitserve.common.config.settings import (
    ENV_PREFIX,
    ModelSettings,
    Repeated,
    flag_name,
    variable_name,
)
from splitserve.supervisor.lifeline import LIFELINE_VARIABLE, STANDBY_VARIABLE

_STOP_SECONDS = 5
_RANK_STOP_SECONDS = 2  # or a worker would be killed before it had killed a rank that is stopped


@dataclass(frozen=True, slots=True, eq=False)
class Child:
    role: str
    process: asyncio.subprocess.Process
    _reports: asyncio.StreamReader
    _orders: asyncio.StreamWriter

    def begin(self, settings: ModelSettings) -> None:
        """For a process on standby."""
        self._orders.write(json.dumps([_arguments(settings), _secrets(settings)]).encode() + b"\n")

    async def ready(self) -> Endpoints:
        line = await self._reports.readline()
        if not line:
            raise StartupError(f"{await self.exited()} while starting.")
        report = json.loads(line)
        if "error" in report:
            raise StartupError(report["error"])
        return Endpoints(**report["endpoints"])

    async def last_words(self) -> str | None:
        """For a process that never reports being ready: once it has exited, the reason it gave."""
        line = await self._reports.readline()
        await self.process.wait()
        return json.loads(line)["error"] if line else None

    async def exited(self) -> str:
        status = await self.process.wait()
        how = f"exited with status {status}"
        if status < 0:
            how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"the {self.role} process {self.process.pid} {how}"

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.send_signal(number)


def spawn(role: str, settings: ModelSettings) -> contextlib.AbstractAsyncContextManager[Child]:
    """The process is gone when the block has ended."""
    return _running(role, _arguments(settings), _secrets(settings))


def spawn_on_standby(role: str, module: str) -> contextlib.AbstractAsyncContextManager[Child]:
    """The process imports that module, and waits for `Child.begin`."""
    return _running(role, [], {STANDBY_VARIABLE: module})


@contextlib.asynccontextmanager
async def _running(
    role: str, arguments: list[str], variables: dict[str, str]
) -> AsyncIterator[Child]:
    ours, theirs = socket.socketpair()
    # Our variables have been read already, and some mean another thing to a single service.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(ENV_PREFIX)}
    reports, writer = await asyncio.open_connection(sock=ours)
    with contextlib.closing(writer):
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "splitserve", role, *arguments),
                env=environment | variables | {LIFELINE_VARIABLE: str(theirs.fileno())},
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches the supervisor, which stops us in order
            )
        child = Child(role, process, reports, writer)
        try:
            yield child
        finally:
            await _stop(child)


def ask_all_to_stop(children: list[Child]) -> None:
    """So that they stop side by side, and not each in its turn."""
    for child in children:
        child.send_signal(STOP_SIGNAL)


async def _stop(child: Child) -> None:
    patience = _RANK_STOP_SECONDS if child.role == "rank" else _STOP_SECONDS
    child.send_signal(STOP_SIGNAL)
    try:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(child.process.wait(), patience)
    finally:
        child.send_signal(signal.SIGKILL)
        await child.process.wait()


def _secrets(settings: ModelSettings) -> dict[str, str]:
    """As variables, since any user of the machine can read a command line."""
    secrets = settings.model_dump(include=settings.secret_names(), exclude_none=True)
    return {variable_name(name): secret for name, secret in secrets.items()}


def _arguments(settings: ModelSettings) -> list[str]:
    elsewhere = {"model", *settings.secret_names()}
    values = settings.model_dump(mode="json", exclude_defaults=True, exclude=elsewhere)
    flags = [
        _flag(name, one)
        for name, value in values.items()
        for one in (value if Repeated in type(settings).model_fields[name].metadata else [value])
    ]
    return [*flags, "--", settings.model]


def _flag(name: str, value: object) -> str:
    if value is True:
        return flag_name(name)
    return f"{flag_name(name)}={','.join(value) if isinstance(value, list) else value}"
