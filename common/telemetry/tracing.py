"""Spans that cost nothing, and import nothing, until `exporting_traces` turns them on."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import TracebackType
from typing import Literal, Self

Carrier = Mapping[str, str]  # W3C trace context: `traceparent` and `tracestate`
Attributes = Mapping[str, str | int | float]
Kind = Literal["internal", "server", "client"]

CARRIER_KEYS = "traceparent", "tracestate"


class TraceSpan:
    """This one records nothing. Parents are passed by hand, as requests live in generators."""

    trace_id: str | None = None

    def child(self, name: str, kind: Kind = "internal") -> "TraceSpan":
        return self

    def carrier(self) -> dict[str, str]:
        """What another service needs to add children."""
        return {}

    def set(self, attributes: Attributes) -> None:
        pass

    def fail(self, reason: str) -> None:
        pass

    def end(self) -> None:
        """Safe to repeat."""

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if isinstance(error, Exception):
            self.fail(type(error).__name__)  # its message may quote the request
        self.end()


NO_SPAN = TraceSpan()

_join: Callable[[Carrier], TraceSpan] | None = None


def join_trace(carrier: Carrier) -> TraceSpan:
    """Stands for the caller's span. Without a valid one, each child starts a trace."""
    return NO_SPAN if _join is None else _join(carrier)


@contextmanager
def exporting_traces(endpoint: str | None, service: str, instance: str) -> Iterator[None]:
    global _join
    if endpoint is None:
        yield
        return
    from splitserve.common.telemetry.otlp import TraceExporter

    exporter = TraceExporter(endpoint, service, instance)
    _join = exporter.join
    try:
        yield
    finally:
        _join = None
        exporter.close()
