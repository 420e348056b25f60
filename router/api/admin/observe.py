"""The HTTP routes that show what the fleet is doing."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from itertools import chain, product

from prometheus_client import PROCESS_COLLECTOR
from prometheus_client.core import GaugeMetricFamily, Metric
from starlette.requests import Request
from starlette.responses import Response

from splitserve.common.base.errors import InvalidRequestError
from splitserve.common.wire.worker_metrics import (
    CONTENT_TYPE,
    exposition,
    picker_metrics,
    replica_metrics,
)
from splitserve.router.api.openai.spec import Operation
from splitserve.router.fleet.fleet import Fleet
from splitserve.router.pipeline.router import Router
from splitserve.router.telemetry.activity import Activity

_STATES = "starting", "ready", "draining", "suspended", "dead"


class TelemetryApi:
    def __init__(self, router: Router[Fleet]) -> None:
        self._router = router

    def operations(self) -> list[Operation]:
        return [
            Operation("/metrics", self._metrics,
                      "Gives Prometheus metrics, with the workers' unless `workers` is false.",
                      query=("workers",), media_type="text/plain"),
            Operation("/v1/activity", self._activity,
                      "Lists the latest requests, or the one with this id, and their transfers.",
                      Activity, query=("id",)),
        ]  # fmt: skip

    async def _metrics(self, request: Request) -> Response:
        """From the reports that come every second, so that a scrape never waits for a worker."""
        if (relayed := request.query_params.get("workers", "true")) not in ("true", "false"):
            raise InvalidRequestError("workers", "must be true or false")
        fleets = self._router.fleets
        reports = {
            fleet.model.name: [r.info for w in fleet.workers for r in w.replicas if r.member]
            for fleet in fleets
        }
        metrics = chain(
            self._router.monitor.metrics.collect(),
            list(_fleet_metrics(fleets)),
            picker_metrics(reports),
            replica_metrics(reports) if relayed == "true" else (),
            PROCESS_COLLECTOR.collect(),
        )
        # A large fleet has thousands of series. A report is replaced, and never changed.
        return Response(await asyncio.to_thread(exposition, metrics), media_type=CONTENT_TYPE)

    async def _activity(self, request: Request) -> Response:
        activity = self._router.monitor.activity(request.query_params.get("id", ""))
        return Response(activity.model_dump_json(), media_type="application/json")


def _fleet_metrics(fleets: list[Fleet]) -> Iterator[Metric]:
    workers = GaugeMetricFamily(
        "splitserve_workers", "As this router sees them.", labels=["model", "role", "state"]
    )
    for fleet in fleets:
        counts = Counter[tuple[str, str]]((worker.role, worker.state) for worker in fleet.workers)
        for kind in product(("prefill", "decode"), _STATES):
            workers.add_metric([fleet.model.name, *kind], counts[kind])
    yield workers
