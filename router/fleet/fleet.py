"""The workers of one model, as they come and go."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Collection, Iterable

from splitserve.common.base.errors import RecalledError, StartupError, UnavailableError
from splitserve.common.base.tasks import together
from splitserve.common.config.settings import Role
from splitserve.common.sampling.params import Limits
from splitserve.common.wire.catalog import Catalog
from splitserve.protos.v1.decode_pb2 import DecodeRequest, DecodeResponse
from splitserve.router.core.errors import StoppingError
from splitserve.router.core.settings import FleetSettings
from splitserve.router.fleet.discovery import AddressSource
from splitserve.router.fleet.disks import Disks
from splitserve.router.fleet.encoders import EncoderProcess, choose_encoder
from splitserve.router.fleet.pacer import Pacer
from splitserve.router.fleet.pulse import BEAT_SECONDS
from splitserve.router.fleet.replica import FleetContext
from splitserve.router.fleet.token_feed import DecodeCall
from splitserve.router.fleet.worker_process import WorkerProcess
from splitserve.router.fleet.worker_registry import WorkerRegistry
from splitserve.router.pipeline.dispatch_request import DispatchRequest, TranscriptRef
from splitserve.router.pipeline.failover import Available
from splitserve.router.pipeline.failover_driver import FailoverDriver
from splitserve.router.pipeline.resume import holder_of
from splitserve.router.routing.dispatcher import Dispatcher, ReplicaState, decode_capacity
from splitserve.router.routing.types import RoutingRules
from splitserve.router.text.served_model import ServedModel

logger = logging.getLogger(__name__)

_REFRESH_WAIT_SECONDS = 1
_MOST_REASONS = 8

_Refreshed = AddressSource | WorkerProcess | EncoderProcess


class Fleet:
    def __init__(
        self,
        settings: FleetSettings,
        model: ServedModel,
        timeout: float,
        pacer: Pacer | None = None,
    ) -> None:
        """The fleets of one event loop must share a `pacer`, or each takes its share of time."""
        if settings.encode_workers and not model.images:
            raise StartupError(f"{model.name} takes no images. Drop --encode-workers.")
        self.model = model
        self.catalog = Catalog()
        self.settings = settings
        self.is_closed = False
        self.desired: dict[Role, int] = {}  # workers. Empty without goals, or workers to go by
        self.drivers: set[FailoverDriver] = set()  # of the open requests
        self.changing_roles = asyncio.Lock()
        # Routers that start together must not all take the same turns.
        rules = RoutingRules(settings.router_policy, settings.disagg, settings.gap_limit)
        self.dispatcher = Dispatcher(rules, first_turn=secrets.randbits(32))
        self._context = FleetContext(
            model,
            self.dispatcher,
            timeout,
            self._outdate_registry,
            pacer or Pacer(),
            self.catalog,
            Disks(self.dispatcher.index, timeout),
        )
        self._sources: dict[Role, list[AddressSource]] = {
            "prefill": [AddressSource(entry) for entry in settings.prefill_workers],
            "decode": [AddressSource(entry) for entry in settings.decode_workers],
        }
        self._workers: dict[tuple[Role, str], WorkerProcess] = {}
        self._encoder_sources = [AddressSource(entry) for entry in settings.encode_workers]
        self._encoders: dict[str, EncoderProcess] = {}
        self._refreshes: dict[_Refreshed, asyncio.Task[None]] = {}
        self._registry, self._registry_is_current = WorkerRegistry(), False
        self._last_served: tuple[Limits, float] | None = None
        self._reported = asyncio.Event()

    @property
    def workers(self) -> list[WorkerProcess]:
        return list(self._workers.values())

    @property
    def encoders(self) -> list[EncoderProcess]:
        return list(self._encoders.values())

    @property
    def processes(self) -> list[WorkerProcess | EncoderProcess]:
        return [*self.workers, *self.encoders]

    @property
    def registry(self) -> WorkerRegistry:
        if not self._registry_is_current:
            before, self._registry = self._registry, WorkerRegistry.of(self.workers, self.catalog)
            self._registry_is_current = True
            for worker, reason in self._registry.left_out.items() - before.left_out.items():
                logger.warning(
                    "%s at %s is not used: it %s", worker.info.id, worker.address, reason
                )
        return self._registry

    @property
    def can_serve(self) -> bool:
        return self.registry.limits is not None

    def limits(self) -> Limits:
        """Once it has served, requests wait a while for a decode worker to come back."""
        if self.registry.limits is not None:
            return self.registry.limits
        if self._last_served is not None:
            limits, when = self._last_served
            if time.monotonic() < when + self.settings.failover_timeout:
                return limits
        raise self.unavailable()

    def capacity(self) -> float:
        return decode_capacity(self.registry.replicas, self.available().ready, time.monotonic())

    def generate(self, dispatch: DispatchRequest) -> FailoverDriver:
        return FailoverDriver(dispatch, self)

    async def share_catalog(self) -> None:
        self._outdate_registry()
        await together(worker.replicas[0].merge_catalog() for worker in self.workers)

    def available(self) -> Available:
        return self.registry.available

    def call(self, to: ReplicaState, body: DecodeRequest, seconds: float | None) -> DecodeCall:
        replica = self.registry.replicas[to]
        return replica.decode_client.decode(body, seconds, replica.info.id)

    async def transcript(
        self, ref: TranscriptRef
    ) -> tuple[ReplicaState, list[DecodeResponse]] | None:
        for state, replica in self.registry.replicas.items():
            if holder_of(replica.info.id, replica.info.dp_rank) == ref.holder and not state.is_late:
                return state, await replica.decode_client.transcript(ref.key)
        return None

    async def watch_pulses(self) -> None:
        """Has requests leave workers that are late, and unread ones those that are leaving."""
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            troubled, staying = False, self.available().ready
            for replica in self.registry.replicas.values():
                troubled |= replica.check_pulse()
                troubled |= bool(replica.decode_client.calls) and not _decodes(
                    replica.routing, staying
                )
            for driver in list(self.drivers) if troubled else ():
                driver.review()

    def encoder_for(self, digest: bytes, weights: bytes) -> str:
        return choose_encoder(self._encoders.values(), digest, weights)

    def note_leaving(self, replica: ReplicaState) -> None:
        """One that has since taken another role has another state, and is not leaving."""
        for worker in self.workers:
            if any(own.routing is replica for own in worker.replicas):
                worker.note_leaving()

    async def reported_within(self, seconds: float) -> bool:
        """Waits for the workers' next reports."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await self._reported.wait()
        return False

    def unavailable(self) -> UnavailableError:
        if self.is_closed:
            return StoppingError()
        if self.available().is_held:
            return RecalledError()
        reasons = [f"{s.entry} {s.problem}" for s in self._sources["decode"] if s.problem]
        reasons += [
            f"{w.address} is {w.state}" + (f" and {w.problem}" if w.problem else "")
            for w in self.workers
            if w.role == "decode"
        ]
        said = "; ".join(reasons[:_MOST_REASONS]) or "none has been found yet"
        return UnavailableError(f"no decode worker is ready for {self.model.name}: {said}")

    async def discover(self) -> None:
        """Resolves the names again. A worker that they no longer list finishes its requests."""
        pools = [*self._sources.values(), self._encoder_sources]
        await self._refresh(source for pool in pools for source in pool if source.is_name)
        await self._list_encoders()
        if self.is_closed:
            return
        listed = {
            (role, address): self._workers.get((role, address))
            or WorkerProcess(role, address, self._context)
            for role, sources in self._sources.items()
            for source in sources
            for address in source.addresses
        }
        for key, worker in self._workers.items():
            worker.is_listed = key in listed
        gone = [w for w in self.workers if not w.is_listed and not w.is_busy]
        self._workers = listed | {k: w for k, w in self._workers.items() if w not in gone}
        self._outdate_registry()
        for worker in gone:
            logger.info("The %s worker at %s has left", worker.role, worker.address)
            if refresh := self._refreshes.pop(worker, None):
                refresh.cancel()
            await worker.close("has left")

    async def _list_encoders(self) -> None:
        before = self._encoders
        self._encoders = {
            address: before.pop(address)
            if address in before
            else EncoderProcess(address, self._context)
            for address in {a for source in self._encoder_sources for a in source.addresses}
        }
        for encoder in before.values():
            if refresh := self._refreshes.pop(encoder, None):
                refresh.cancel()
            await encoder.channel.close()

    async def refresh(self) -> None:
        await self._refresh(self.processes)
        self._outdate_registry()  # for the new speeds
        if (limits := self.registry.limits) is not None:
            self._last_served = limits, time.monotonic()
        self._announce_reports()

    def close(self) -> None:
        self.is_closed = True
        for refresh in self._refreshes.values():
            refresh.cancel()
        for worker in self.workers:
            worker.disconnect("is out of reach, as the router is shutting down")
        self._announce_reports()

    async def _refresh(self, subjects: Iterable[_Refreshed]) -> None:
        """Asks them all, but waits only briefly: one that hangs must not hide the others."""
        tasks = []
        for subject in () if self.is_closed else subjects:
            task = self._refreshes.get(subject)
            if task is not None and task.done() and not task.cancelled():
                task.result()  # a bug there ends the process
            if task is None or task.done():
                task = self._refreshes[subject] = asyncio.create_task(subject.refresh())
            tasks.append(task)
        if tasks:
            await asyncio.wait(tasks, timeout=_REFRESH_WAIT_SECONDS)

    def _announce_reports(self) -> None:
        self._reported.set()
        self._reported.clear()

    def _outdate_registry(self) -> None:
        self._registry_is_current = False


def _decodes(replica: ReplicaState | None, ready: Collection[ReplicaState]) -> bool:
    return replica in ready and replica is not None and replica.profile.role == "decode"
