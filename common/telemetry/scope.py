"""The request that a worker's task is serving, for its logs and its spans.

Every span of a worker is a child of the router's. A worker that is killed exports no more spans,
so any that hung from its own would be cut off from the trace.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from splitserve.common.telemetry.tracing import NO_SPAN, Carrier, TraceSpan, join_trace


class Scope(NamedTuple):
    request_id: str = ""
    parent: TraceSpan = NO_SPAN


_OUTSIDE = Scope()
_current = ContextVar("scope", default=_OUTSIDE)


def current_scope() -> Scope:
    return _current.get()


@contextmanager
def serving(request_id: str, carrier: Carrier) -> Iterator[None]:
    """The tasks that the block starts inherit it. Only the router decides what is traced."""
    token = _current.set(Scope(request_id, join_trace(carrier) if carrier else NO_SPAN))
    try:
        yield
    finally:
        _current.reset(token)


def span(name: str) -> TraceSpan:
    return _current.get().parent.child(name)


class Stages:
    """One after another, each timed and each a span."""

    def __init__(self, first: str) -> None:
        self.current: str | None = first
        self._parent = current_scope().parent  # a later stage may begin in another task
        self._span = span(first)
        self._started = time.perf_counter()

    def begin(self, name: str | None) -> float:
        """Returns the milliseconds of the stage that this ends. None is a gap between stages."""
        self._span.end()
        self.current, self._span = name, self._parent.child(name) if name else NO_SPAN
        started, self._started = self._started, time.perf_counter()
        return 1000 * (self._started - started)

    def close(self) -> None:
        self._span.end()
