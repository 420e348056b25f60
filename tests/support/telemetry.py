"""What receives a stack's telemetry: an OTLP collector, and a real Prometheus."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
import httpx
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import Process, eventually
from tests.support.programs import require_program


@dataclass
class Span:
    service: str
    instance: str
    trace: str
    id: str
    parent: str
    name: str
    start: float
    end: float
    failed: bool
    attributes: dict


def _plain(attributes):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in attributes}


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []
        self._server = grpc.server(ThreadPoolExecutor(2))
        otlp_grpc.add_TraceServiceServicer_to_server(self, self._server)
        self.url = f"http://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(0)

    def Export(self, request, context):
        for group in request.resource_spans:
            source = _plain(group.resource.attributes)
            self.spans += [
                Span(
                    source["service.name"].removeprefix("splitserve-"),
                    source["service.instance.id"],
                    span.trace_id.hex(),
                    span.span_id.hex(),
                    span.parent_span_id.hex(),
                    span.name,
                    span.start_time_unix_nano / 1e9,
                    span.end_time_unix_nano / 1e9,
                    span.status.code == span.status.STATUS_CODE_ERROR,
                    _plain(span.attributes),
                )
                for scope in group.scope_spans
                for span in scope.spans
            ]
        return otlp.ExportTraceServiceResponse()

    def trace(self, trace_id, *awaited):
        """Its spans, once the root and those with these names have come."""

        def arrived():
            spans = [span for span in self.spans if span.trace == trace_id]
            return {"request", *awaited} <= {span.name for span in spans} and spans

        return eventually(arrived)


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [
            s for family in text_string_to_metric_families(text) for s in family.samples
        ]

    def __call__(self, name, **labels):
        """The sum of the series that have those labels."""
        return sum(
            s.value for s in self.samples if s.name == name and labels.items() <= s.labels.items()
        )


@contextlib.contextmanager
def prometheus(folder, targets, rules):
    """Scrapes those URLs. Yields a way to call its API."""
    jobs = [
        {
            "job_name": str(number),
            "params": {key: [value] for key, value in httpx.URL(url).params.items()},
            "static_configs": [{"targets": [httpx.URL(url).netloc.decode()]}],
        }
        for number, url in enumerate(targets)
    ]
    timing = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config = {"global": timing, "scrape_configs": jobs, "rule_files": [str(rules)]}
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    flags = ["--config.file=prometheus.yaml", "--web.listen-address=127.0.0.1:0"]
    command = [require_program("prometheus"), "--storage.tsdb.path=data"]
    with Process(*flags, command=command, cwd=folder) as process:
        address = process.wait_for(r'"Listening on" address=(\S+)')[1]
        process.wait_for("ready to receive web requests")
        with httpx.Client(base_url=f"http://{address}/api/v1", timeout=60) as api:
            yield (
                lambda route, **params: (
                    api.get(route, params=params).raise_for_status().json()["data"]
                )
            )
