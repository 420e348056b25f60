"""Keeps one worker running, at one address."""

import asyncio
import logging
import time
from math import inf
from typing import NoReturn

from splitserve.common.base.addresses import split_address
from splitserve.common.base.errors import StartupError
from splitserve.common.config.settings import ProcessRole, WorkerSettings
from splitserve.supervisor.child import spawn

logger = logging.getLogger(__name__)

_FIRST_DELAY_SECONDS = 0.25
_LONGEST_DELAY_SECONDS = 30
_STEADY_SECONDS = 10  # a worker that has served for this long starts again without delay


async def keep_running(
    role: ProcessRole, settings: WorkerSettings, address: asyncio.Future[str]
) -> NoReturn:
    """The first start sets `address`, or else raises. The process is gone when this has ended."""
    delay = 0.0
    while True:
        served_for = 0.0
        async with spawn(role, settings) as child:
            try:
                bound = (await child.ready()).grpc
            except StartupError as error:
                if not address.done():
                    raise
                reason = f"the {role} worker did not start ({error})"
            else:
                if not address.done():
                    address.set_result(bound)
                    settings = settings.model_copy(update={"grpc_port": split_address(bound)[1]})
                ready_at = time.monotonic()
                reason = await child.exited()
                # One that has drained did not fail, however short its life.
                served_for = time.monotonic() - ready_at if child.process.returncode else inf
        delay = 0 if served_for >= _STEADY_SECONDS else 2 * delay
        delay = min(max(delay, _FIRST_DELAY_SECONDS), _LONGEST_DELAY_SECONDS)
        logger.warning("Starting another in %g s, as %s", delay, reason)
        await asyncio.sleep(delay)
