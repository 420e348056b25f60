"""Keeps one worker running, at one address."""

import asyncio
import logging
import time
from math import inf
from typing import NoReturn

from splitserve.common.base.addresses import split_address
from splitserve.common.base.errors import StartupError
from splitserve.common.config.settings import Role, WorkerSettings
from splitserve.supervisor.child import spawn

logger = logging.getLogger(__name__)

_FIRST_DELAY_SECONDS = 0.25
_LONGEST_DELAY_SECONDS = 30
_STEADY_SECONDS = 10  # a worker that has served for this long starts again without delay


class Keeper:
    def __init__(self, role: Role, settings: WorkerSettings) -> None:
        self.address: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._role = role
        self._settings = settings

    async def run(self) -> NoReturn:
        """Raises only if the first start fails. The process is gone when this has ended."""
        delay = 0.0
        while True:
            served_for = 0.0
            async with spawn(self._role, self._settings) as child:
                try:
                    self._note((await child.ready()).grpc)
                except StartupError as error:
                    if not self.address.done():
                        raise
                    reason = f"the {self._role} worker did not start ({error})"
                else:
                    ready_at = time.monotonic()
                    reason = await child.exited()
                    # One that has drained did not fail, however short its life.
                    served_for = time.monotonic() - ready_at if child.process.returncode else inf
            delay = next_delay(delay, served_for)
            logger.warning("Starting another in %g s, as %s", delay, reason)
            await asyncio.sleep(delay)

    def _note(self, address: str) -> None:
        if not self.address.done():
            self.address.set_result(address)
            port = split_address(address)[1]
            self._settings = self._settings.model_copy(update={"grpc_port": port})


def next_delay(previous: float, served_for: float) -> float:
    if served_for >= _STEADY_SECONDS:
        return _FIRST_DELAY_SECONDS
    return min(max(2 * previous, _FIRST_DELAY_SECONDS), _LONGEST_DELAY_SECONDS)
