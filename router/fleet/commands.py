"""Takes an admin's orders to all of a model's workers."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

from splitserve.common.base.errors import InvalidRequestError, UnavailableError
from splitserve.common.base.tasks import together
from splitserve.common.wire.messages import ORDERS
from splitserve.protos.v1.worker_pb2 import ControlRequest, Weights
from splitserve.router.fleet.fleet import Fleet
from splitserve.router.fleet.worker_process import CONTROL_SECONDS, WorkerProcess

_POLL_SECONDS = 0.01, 0.2  # at first, and at most


class FleetCommands:
    def __init__(self, fleet: Fleet) -> None:
        """Refuses a fleet that could not obey."""
        self.catalog = fleet.catalog
        self.share_catalog = fleet.share_catalog
        self._fleet = fleet
        if old := [w.info.id for w in self._workers() if ORDERS not in w.info.features]:
            raise UnavailableError(f"{old[0]} is too old for this. Upgrade it first")

    @asynccontextmanager
    async def staging(self, source: str) -> AsyncIterator[Weights]:
        """A worker that dies meanwhile is left out. Its successor loads them for itself."""
        with ExitStack() as calls:
            workers = self._workers()
            answers = await together(worker.stage(source, calls) for worker in workers)
            staged = {w: answer for w, answer in zip(workers, answers, strict=True) if answer}
            if not any(worker.role == "decode" for worker in staged):
                raise self._fleet.unavailable()
            fingerprint, *others = {answer.fingerprint for answer in staged.values()}
            if others:
                raise InvalidRequestError("weight_dir", "the workers find different weights there")
            yield Weights(
                fingerprint=fingerprint, original=all(a.original for a in staged.values())
            )

    def decodes_with(self, fingerprint: bytes) -> bool:
        decoders = (worker for worker in self._workers() if worker.role == "decode")
        return any(worker.info.model.fingerprint == fingerprint for worker in decoders)

    async def settle(self, order: str) -> str:
        await self.share_catalog()
        (pause, longest), latest = _POLL_SECONDS, self.catalog.orders
        try:
            async with asyncio.timeout(CONTROL_SECONDS):
                await self._fleet.refresh()
                while any(worker.info.obeyed < latest for worker in self._workers()):
                    await asyncio.sleep(pause := min(1.2 * pause, longest))
                    await self._fleet.refresh()
        except TimeoutError:
            raise UnavailableError(f"the workers took over {CONTROL_SECONDS} s to obey") from None
        for info in (worker.info for worker in self._workers() if order in worker.info.disobeyed):
            return f"{info.id} {info.disobeyed[order]}"
        return "" if self._workers() else "no worker is left"

    async def reset_prefix_cache(self) -> None:
        await together(w.control(ControlRequest(reset_prefix_cache=True)) for w in self._workers())
        await together(encoder.reset_cache() for encoder in self._fleet.encoders)

    def _workers(self) -> list[WorkerProcess]:
        """Those that answer and are staying. One process may be listed twice."""
        live = (w for w in self._fleet.workers if w.state in ("ready", "suspended"))
        return list({worker.info.id: worker for worker in live}.values())
