"""Sends spans to an OpenTelemetry collector, from a thread that no request waits for."""

import logging
import threading
import time
from collections.abc import Sequence
from importlib.metadata import version

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from splitserve.common.telemetry.tracing import NO_SPAN, Attributes, Carrier, Kind, TraceSpan

logger = logging.getLogger(__name__)

_FLUSH_SECONDS = 1
_SECONDS_BETWEEN_COMPLAINTS = 300
_W3C = TraceContextTextMapPropagator()
# They would log every retry, and every span that a full queue drops.
_TALKATIVE = "opentelemetry.exporter.otlp", "opentelemetry.sdk._shared_internal"


class TraceExporter:
    def __init__(self, endpoint: str, service: str, instance: str) -> None:
        for name in _TALKATIVE:
            logging.getLogger(name).setLevel(logging.CRITICAL)
        identity = {
            "service.name": f"splitserve-{service}",
            "service.version": version("splitserve"),
            "service.instance.id": instance,
        }
        self._provider = TracerProvider(resource=Resource.create(identity), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_Collector(endpoint)))
        self._tracer = self._provider.get_tracer("splitserve")

    def join(self, carrier: Carrier) -> TraceSpan:
        return _Parent(self._tracer, _W3C.extract(carrier, Context()))

    def close(self) -> None:
        """A collector that does not answer must not hold up the exit."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


class _Collector(OTLPSpanExporter):
    def __init__(self, endpoint: str) -> None:
        super().__init__(endpoint, insecure=endpoint.startswith("http://"))
        self._url = endpoint
        self._next_complaint = 0.0

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = super().export(spans)
        if result is SpanExportResult.FAILURE and time.monotonic() >= self._next_complaint:
            self._next_complaint = time.monotonic() + _SECONDS_BETWEEN_COMPLAINTS
            logger.warning("Dropping spans, as %s does not take them (--otlp-endpoint)", self._url)
        return result


class _Parent(TraceSpan):
    def __init__(self, tracer: trace.Tracer, context: Context) -> None:
        self._tracer = tracer
        self._context = context
        if (ids := trace.get_current_span(context).get_span_context()).is_valid:
            self.trace_id = trace.format_trace_id(ids.trace_id)

    def child(self, name: str, kind: Kind = "internal") -> TraceSpan:
        span = self._tracer.start_span(name, self._context, trace.SpanKind[kind.upper()])
        return _Recording(self._tracer, span) if span.is_recording() else NO_SPAN

    def carrier(self) -> dict[str, str]:
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, self._context)
        return carrier


class _Recording(_Parent):
    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        super().__init__(tracer, trace.set_span_in_context(span, Context()))
        self._span = span

    def set(self, attributes: Attributes) -> None:
        self._span.set_attributes(attributes)

    def fail(self, reason: str) -> None:
        self._span.set_status(trace.StatusCode.ERROR, reason)

    def end(self) -> None:
        if self._span.is_recording():
            self._span.end()
