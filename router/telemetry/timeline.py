"""One request's timeline. Its metrics, spans, log line and row on the status page come from it."""

import re
import secrets
import time
from collections import defaultdict, deque
from typing import Literal, NamedTuple

from splitserve.common.telemetry.tracing import Carrier, TraceSpan, join_trace
from splitserve.protos.v1.inference_pb2 import Route, Timings, Usage
from splitserve.router.core.events import Finish, FinishReason, ReplyUpdate
from splitserve.router.telemetry.metrics import ModelMetrics

REQUEST_ID_KEY = "x-request-id"  # an HTTP header, or gRPC metadata
_LABEL = re.compile("[ -~]{1,256}")
_MOST_MOVES = 16


def new_request_id() -> str:
    return secrets.token_hex(12)


def client_label(caller: Carrier) -> str | None:
    """Two clients may choose the same, so nothing is keyed by it."""
    label = caller.get(REQUEST_ID_KEY, "")
    return label if _LABEL.fullmatch(label) else None


class Move(NamedTuple):
    kind: Literal["failover", "migration"]
    at: float
    worker: str  # that it left


class Timeline:
    """Times are in seconds since the receipt."""

    def __init__(
        self, api: str = "python", caller: Carrier | None = None, tenant: str = ""
    ) -> None:
        self.id = new_request_id()
        self.client_request_id = client_label(caller or {})
        self.api = api
        self.tenant = tenant
        self.is_resumed = False  # by its client, which has had the start of the reply
        self.received_at = time.time()
        self.created = int(self.received_at)  # as its client is told
        self.model = ""
        self.metrics: ModelMetrics | None = None
        self.usage = Usage()
        self.decode_worker: str | None = None  # known before any route is
        self.routes: dict[str, Route] = {}  # by prompt, with that of the first token first
        self.moves = deque[Move](maxlen=_MOST_MOVES)
        self.first_token: float | None = None
        self.stages: dict[str, float] = {}  # that add up to `first_token`
        self.generated = defaultdict[int, int](int)  # tokens, by choice
        self.finish_reasons: list[FinishReason] = []
        self._started = time.perf_counter()
        self._last_heard: dict[int, float] = {}  # by choice
        self.span = join_trace(caller or {}).child("request", "server")
        self._preparing = self.span.child("router.prepare")

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def sequel(self) -> "Timeline":
        """For work that outlasts the request. It joins the trace, and counts in no metric."""
        sequel = Timeline(self.api)
        sequel.span = self.span
        return sequel

    def mark_prepared(self) -> None:
        self._preparing.end()
        self.stages.setdefault("prepare", self.elapsed)

    def attempt(self, worker: str) -> TraceSpan:
        """Its time on one decode worker, and the parent of all that workers do for it."""
        self.decode_worker = worker
        span = self.span.child("router.attempt", "client")
        span.set({"splitserve.decode_worker": worker})
        return span

    def moved(self, kind: Literal["failover", "migration"], worker: str) -> None:
        self.moves.append(Move(kind, self.elapsed, worker))
        if self.metrics:
            self.metrics.moves[kind].inc()

    def record(self, update: ReplyUpdate) -> None:
        """Runs for every token."""
        count, metrics = len(update.token_ids), self.metrics
        if metrics is None or not (count or update.finishes_choice):
            return
        now = time.perf_counter() - self._started
        if self.first_token is None:
            self._mark_first_token(now, metrics)
        if count:
            metrics.generated_tokens.inc(count)
            if (before := self._last_heard.get(update.choice)) is not None:
                metrics.gaps.observe(now - before)
            self._last_heard[update.choice] = now
            self.generated[update.choice] += count
        if update.finishes_choice:
            self.finish_reasons += [e.reason for e in update.events if isinstance(e, Finish)]

    def _mark_first_token(self, now: float, metrics: ModelMetrics) -> None:
        timings = next(iter(self.routes.values()), Route()).timings
        self.first_token = now
        self.stages = first_token_stages(now, self.stages["prepare"], timings)
        metrics.first_token.observe(now)
        for stage, seconds in self.stages.items():
            metrics.stages[stage].observe(seconds)


def first_token_stages(first_token: float, prepared: float, timings: Timings) -> dict[str, float]:
    """Each worker measures durations by its own clock, so no two clocks are compared."""
    transfer_ms = timings.prefill_ms - timings.prefill_queue_ms - timings.compute_ms
    on_workers = {
        "decode_wait": timings.queue_ms / 1000,
        "queue": timings.prefill_queue_ms / 1000,
        "prefill": timings.compute_ms / 1000,
        "transfer": max(0, transfer_ms) / 1000,
    }
    rest = max(0, first_token - prepared - sum(on_workers.values()))
    return {"prepare": prepared, "dispatch": rest, **on_workers}
