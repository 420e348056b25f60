"""The HTTP routes that show what the fleet is doing."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from itertools import chain, product
from typing import Literal

from msgspec import Struct
from prometheus_client import PROCESS_COLLECTOR
from prometheus_client.core import GaugeMetricFamily, Metric
from starlette.requests import Request
from starlette.responses import Response

from splitserve.common.base.errors import InvalidRequestError, UnavailableError
from splitserve.common.base.tasks import together
from splitserve.common.wire.worker_metrics import (
    CONTENT_TYPE,
    exposition,
    picker_metrics,
    replica_metrics,
)
from splitserve.router.api.admin.status_page import page_operations
from splitserve.router.core.tenants import OPERATOR, Tenant
from splitserve.router.fleet.fleet import Fleet
from splitserve.router.fleet.status import describe_worker
from splitserve.router.http.access import bears_admin_key, require_operator, tenant_of
from splitserve.router.http.api import HttpApi, Operation
from splitserve.router.http.bodies import json_response
from splitserve.router.telemetry.activity import Activity

_NO_WORKER = "no decode worker is ready. /v1/workers says why"
_STATES = "starting", "ready", "draining", "suspended", "dead"


class Health(Struct, omit_defaults=True):
    status: Literal["ok", "degraded"]
    unavailable: dict[str, str] = {}


class StatusApi(HttpApi):
    def operations(self) -> list[Operation]:
        return [
            Operation("GET", "/v1/workers", self._workers, "Lists each worker's state and load."),
            Operation("GET", "/health", self._health, "Says whether a request can be served.",
                      Health, query=("model",), needs_key=False),
            Operation("GET", "/livez", self._alive,
                      "Says that the router runs, whatever its workers do.", needs_key=False),
            Operation("GET", "/metrics", self._metrics,
                      "Gives Prometheus metrics, with the workers' unless `workers` is false.",
                      query=("workers",), media_type="text/plain",
                      needs_key=bool(self.settings.tenants)),
            Operation("GET", "/v1/activity", self._activity,
                      "Lists the latest requests, or the one with this id, and their transfers.",
                      Activity, query=("id",)),
            *page_operations(),
        ]  # fmt: skip

    def authorize(self, request: Request) -> Tenant:
        if self.settings.tenants and bears_admin_key(request, self.settings):
            return OPERATOR
        return super().authorize(request)

    async def _workers(self, request: Request) -> Response:
        require_operator(tenant_of(request))  # its counts and checksums tell of others' prompts
        fleets = self.router.fleets
        await together(fleet.refresh() for fleet in fleets)
        return json_response([describe_worker(w, f) for f in fleets for w in f.processes])

    async def _health(self, request: Request) -> Response:
        """One model's trouble must not take the router, and so the others, out of service."""
        is_open = self.settings.tenants is None  # or only the operator may learn of the models
        if (name := request.query_params.get("model")) and not is_open:
            require_operator(self.authorize(request))
        fleets = [self.router.fleet(name)] if name else self.router.fleets
        down = {f.model.name: str(f.unavailable()) for f in fleets if not f.can_serve}
        if len(down) == len(fleets):
            raise UnavailableError(". ".join(down.values()) if is_open or name else _NO_WORKER)
        return json_response(Health("degraded" if down else "ok", down if is_open else {}))

    async def _alive(self, request: Request) -> Response:
        return json_response(Health("ok"))

    async def _metrics(self, request: Request) -> Response:
        """From the reports that come every second, so that a scrape never waits for a worker."""
        if self.settings.tenants:
            require_operator(tenant_of(request))
        if (relayed := request.query_params.get("workers", "true")) not in ("true", "false"):
            raise InvalidRequestError("workers", "must be true or false")
        fleets = self.router.fleets
        reports = {
            fleet.model.name: [r.info for w in fleet.workers for r in w.replicas if r.routing]
            for fleet in fleets
        }
        with_encoders = {
            f.model.name: reports[f.model.name] + [e.info for e in f.encoders if e.state == "ready"]
            for f in fleets
        }
        metrics = chain(
            self.router.monitor.collect(),
            list(_fleet_metrics(fleets)),
            picker_metrics(reports),
            replica_metrics(with_encoders) if relayed == "true" else (),
            PROCESS_COLLECTOR.collect(),
        )
        # A large fleet has thousands of series. A report is replaced, and never changed.
        return Response(await asyncio.to_thread(exposition, metrics), media_type=CONTENT_TYPE)

    async def _activity(self, request: Request) -> Response:
        wanted, tenant = request.query_params.get("id", ""), tenant_of(request)
        activity = self.router.monitor.activity(wanted, tenant.name)
        return Response(activity.model_dump_json(), media_type="application/json")


def _fleet_metrics(fleets: list[Fleet]) -> Iterator[Metric]:
    workers = GaugeMetricFamily(
        "splitserve_workers", "As this router sees them.", labels=["model", "role", "state"]
    )
    for fleet in fleets:
        counts = Counter[tuple[str, str]]((worker.role, worker.state) for worker in fleet.processes)
        for kind in product(["encode"] * bool(fleet.encoders) + ["prefill", "decode"], _STATES):
            workers.add_metric([fleet.model.name, *kind], counts[kind])
    yield workers
    desired = GaugeMetricFamily(
        "splitserve_desired_workers", "For the load to meet its limits.", labels=["model", "role"]
    )
    for fleet in fleets:
        for role, count in fleet.desired.items():
            desired.add_metric([fleet.model.name, role], count)
    yield desired
