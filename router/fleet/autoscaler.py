"""Feeds a fleet's reports to its `Scaler`, and acts on what that says."""

import asyncio
import logging
import math
import time
from collections import Counter

from splitserve.common.base.errors import UnavailableError
from splitserve.common.config.settings import Role
from splitserve.common.wire.messages import role_to_proto
from splitserve.protos.v1.worker_pb2 import ControlRequest
from splitserve.router.fleet.fleet import Fleet
from splitserve.router.fleet.reports import scaling_report_of
from splitserve.router.fleet.worker_process import WorkerProcess
from splitserve.router.routing.scaling import Goals, Scaler

logger = logging.getLogger(__name__)

_SWITCH_SECONDS = 1  # a worker answers at once, and the polling of all waits for this


class Autoscaler:
    def __init__(self, fleet: Fleet) -> None:
        settings = fleet.settings
        self._fleet = fleet
        self._scaler = Scaler(Goals(settings.first_token_limit, settings.gap_limit))
        self._roles: dict[str, Role] = {}

    async def update(self) -> None:
        """After each round of reports."""
        fleet, now = self._fleet, time.monotonic()
        replicas = {(r.info.id, r.info.dp_rank): (s, r) for s, r in fleet.registry.replicas.items()}
        self._scaler.observe(now, [scaling_report_of(r.info, s) for s, r in replicas.values()])
        ready = fleet.available().ready
        workers = [worker for worker in fleet.workers if worker.replicas[0].routing in ready]
        if not workers:
            fleet.desired = {}
            return
        counts = Counter(replica.profile.role for replica in ready)
        advised = self._scaler.advise(
            now, counts["prefill"], counts["decode"], fleet.settings.is_split
        )
        sizes = {worker.role: len(worker.replicas) for worker in workers}
        roles: tuple[Role, Role] = "prefill", "decode"
        fleet.desired = {
            r: math.ceil(n / sizes.get(r, 1)) for r, n in zip(roles, advised, strict=True)
        }

        before, self._roles = self._roles, {worker.info.id: worker.role for worker in workers}
        if any(before.get(id_, role) != role for id_, role in self._roles.items()):
            self._scaler.note_switch(now)
        for role, sign in zip(roles, (1, -1), strict=True) if fleet.settings.switches_roles else ():
            if len(others := [worker for worker in workers if worker.role != role]) > 1:
                # Every router picks the same one, so those that act together switch only that.
                worker = min(others, key=lambda w: (w.replicas[0].listed_role != role, w.info.id))
                moved = sign * len(worker.replicas)
                if self._scaler.would_gain(now, counts["prefill"], counts["decode"], moved):
                    await self._switch(worker, role)

    async def _switch(self, worker: WorkerProcess, role: Role) -> None:
        if self._fleet.changing_roles.locked():
            return
        logger.info("Switching %s to %s, which the load needs more", worker.info.id, role)
        self._scaler.note_switch(time.monotonic())
        try:
            async with self._fleet.changing_roles, asyncio.timeout(_SWITCH_SECONDS):
                await worker.control(ControlRequest(role=role_to_proto(role)))
                await worker.refresh()
        except (UnavailableError, TimeoutError) as error:
            logger.warning(
                "%s may not have switched: %s", worker.info.id, str(error) or "it is slow"
            )
