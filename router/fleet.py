"""The workers behind a router, and the choice between them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import NoReturn

from splitserve.common.errors import HandoffError, UnavailableError
from splitserve.router.served_model import ServedModel
from splitserve.router.settings import RouterSettings
from splitserve.router.workers import RemoteWorker

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1


class Fleet:
    def __init__(self, settings: RouterSettings, model: ServedModel) -> None:
        worker = partial(RemoteWorker, model=model, timeout=settings.peer_timeout)
        self._prefill = [worker("prefill", address) for address in settings.prefill_workers]
        self._decode = [worker("decode", address) for address in settings.decode_workers]
        self._closed = False
        self.workers = self._prefill + self._decode
        self._refreshes: dict[RemoteWorker, asyncio.Task[None]] = {}
        self._mismatches: dict[tuple[str, str], str] = {}

    @property
    def can_serve(self) -> bool:
        return bool(_ready(self._decode))

    def choose_decode(self) -> RemoteWorker:
        if worker := _least_loaded(_ready(self._decode)):
            return worker
        states = ", ".join(f"{worker.address} is {worker.state}" for worker in self._decode)
        raise UnavailableError(f"no decode worker is ready: {states}")

    def choose_prefill(self, decode: RemoteWorker) -> RemoteWorker | None:
        return _least_loaded(w for w in _ready(self._prefill) if self._can_pair(w, decode))

    async def refresh(self) -> None:
        """Asks every worker, but waits only briefly: one that hangs must not hide the others."""
        if self._closed:
            return
        for worker in self.workers:
            if worker not in self._refreshes or self._refreshes[worker].done():
                self._refreshes[worker] = asyncio.create_task(worker.refresh())
        done, _ = await asyncio.wait(self._refreshes.values(), timeout=_POLL_SECONDS)
        for task in done:
            if not task.cancelled():
                task.result()

    async def watch(self, report_health: Callable[[bool], Awaitable[None]]) -> NoReturn:
        while True:
            await report_health(self.can_serve)
            await asyncio.sleep(_POLL_SECONDS)
            await self.refresh()

    def close(self) -> None:
        self._closed = True
        for refresh in self._refreshes.values():
            refresh.cancel()
        for worker in self.workers:
            worker.disconnect("is out of reach, as the router is shutting down")

    def _can_pair(self, prefill: RemoteWorker, decode: RemoteWorker) -> bool:
        pair = prefill.address, decode.address
        try:
            prefill.credentials.agree(decode.credentials)
        except HandoffError as error:
            if self._mismatches.get(pair) != str(error):
                logger.warning("%s and %s are not paired, as %s", *pair, error)
            self._mismatches[pair] = str(error)
            return False
        return True


def _ready(workers: list[RemoteWorker]) -> list[RemoteWorker]:
    return [
        replica for worker in workers for replica in worker.replicas if replica.state == "ready"
    ]


def _least_loaded(workers: Iterable[RemoteWorker]) -> RemoteWorker | None:
    """Ties go to the first, so a quiet fleet keeps a conversation on one worker's cache."""
    return min(workers, key=lambda worker: worker.load, default=None)
