"""Follows every request to its end, and remembers the latest."""

import heapq
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter

from prometheus_client.core import Metric
from starlette.exceptions import HTTPException

from splitserve.common.base.errors import (
    InvalidRequestError,
    OverloadedError,
    RequestError,
    UnavailableError,
    UnknownModelError,
)
from splitserve.common.telemetry.tracing import Attributes, Carrier
from splitserve.router.core.conversation import Conversation
from splitserve.router.core.errors import DeadlineError, RateLimitError
from splitserve.router.core.images import IMAGE_MARK
from splitserve.router.core.request import Prompt, Request
from splitserve.router.core.settings import RequestLog
from splitserve.router.telemetry.activity import Activity, Outcome, RequestSummary, transfers_of
from splitserve.router.telemetry.metrics import ModelMetrics, OutcomeCounters, RouterMetrics
from splitserve.router.telemetry.timeline import Timeline
from splitserve.router.telemetry.vllm_metrics import VllmMetrics

logger = logging.getLogger(__name__)

_REMEMBERED = 1000
_LISTED = 100
_LOGGED_CHARACTERS = 4096
_REJECTIONS = {
    InvalidRequestError: "invalid",
    UnknownModelError: "unknown_model",
    RateLimitError: "rate_limited",
    OverloadedError: "overloaded",
    UnavailableError: "unavailable",
}


class Monitor:
    def __init__(self, models: Iterable[str], log: RequestLog) -> None:
        self._metrics = metrics = RouterMetrics()
        self._models = {model: ModelMetrics(metrics, model) for model in models}
        self._vllm_metrics = VllmMetrics(self._models)
        # A name that a client made up must not become a label.
        self._outcomes = {model: OutcomeCounters(metrics, model) for model in ("", *self._models)}
        self._log = log
        self._open: set[Timeline] = set()
        self._ended = deque[RequestSummary](maxlen=_REMEMBERED)

    @contextmanager
    def reading(self, api: str, caller: Carrier, tenant: str = "") -> Iterator[Timeline]:
        """For an API, while it reads a request. If that goes well, `following` takes over."""
        timeline = Timeline(api, caller, tenant)
        try:
            yield timeline
        except BaseException as error:
            self._end(timeline, error)
            raise

    @contextmanager
    def following(self, timeline: Timeline, request: Request) -> Iterator[None]:
        self._open.add(timeline)
        try:
            yield
        except BaseException as error:
            self._end(timeline, error, request)
            raise
        self._end(timeline, None, request)

    def assign(self, timeline: Timeline, model: str) -> None:
        timeline.model, timeline.metrics = model, self._models[model]
        timeline.metrics.open.inc()

    def collect(self) -> Iterator[Metric]:
        yield from (ours := list(self._metrics.collect()))
        yield from self._vllm_metrics.collect(ours)

    def activity(self, wanted: str = "", tenant: str = "") -> Activity:
        """`wanted` is a request's id, as any of its forms has it, its label, or a trace's id."""
        ended = [one for one in self._ended if tenant in ("", one.tenant)]
        running = (one for one in self._open if tenant in ("", one.tenant))
        every: Iterable[Timeline | RequestSummary] = chain(running, ended)
        if wanted:
            every = (
                one
                for one in every
                if one.id in wanted or wanted in (one.client_request_id, _trace_id(one))
            )
        newest = heapq.nlargest(_LISTED, every, attrgetter("received_at"))
        requests = [RequestSummary.of(one) if isinstance(one, Timeline) else one for one in newest]
        return Activity(requests=requests, transfers=transfers_of(ended))

    def _end(
        self, timeline: Timeline, error: BaseException | None, request: Request | None = None
    ) -> None:
        self._open.discard(timeline)
        timeline.mark_prepared()
        outcome, reason = _outcome_of(error, has_begun=timeline.first_token is not None)
        self._ended.append(summary := RequestSummary.of(timeline, outcome, reason))
        self._count(timeline, summary)
        if timeline.span.trace_id:
            timeline.span.set(_attributes(summary))
            if outcome not in ("ok", "cancelled"):
                timeline.span.fail(reason or outcome)
            timeline.span.end()
        if self._log != "troubled" or outcome in ("failed", "timeout") or timeline.moves:
            self._write(summary, request)

    def _count(self, timeline: Timeline, summary: RequestSummary) -> None:
        outcomes = self._outcomes[timeline.model]
        outcomes.requests[summary.outcome].inc()
        if summary.outcome == "rejected" and summary.reason:
            outcomes.rejections[summary.reason].inc()
        if timeline.tenant:
            self._metrics.count_usage(
                timeline.tenant, timeline.model, summary.outcome, _used(timeline)
            )
        if metrics := timeline.metrics:
            metrics.open.dec()
            metrics.resumes.inc(timeline.is_resumed)
            if summary.outcome != "rejected":
                self._vllm_metrics.count(timeline, summary)
            if summary.outcome == "ok":
                metrics.prompt_tokens.inc(summary.prompt_tokens)
                metrics.cached_tokens.inc(summary.cached_tokens)
                metrics.durations.observe(summary.total_ms / 1000)

    def _write(self, summary: RequestSummary, request: Request | None) -> None:
        fields = {"request_id": summary.id} | summary.model_dump(exclude={"id", "received_at"})
        if self._log == "prompts" and request is not None:
            fields["prompt"] = _quote(request.prompts[0])
        logger.info("A request has ended", extra={"fields": fields})


def _used(timeline: Timeline) -> dict[str, int]:
    """A request that ends early has still used its tokens. None is counted again in a resume."""
    has_prompt = timeline.first_token is not None and not timeline.is_resumed
    return {
        "prompt": timeline.usage.prompt_tokens * has_prompt,
        "cached": timeline.usage.cached_tokens * has_prompt,
        "generated": sum(timeline.generated.values()),
    }


def _outcome_of(error: BaseException | None, has_begun: bool) -> tuple[Outcome, str | None]:
    if error is None:
        return "ok", None
    # The only HTTP error here is that of a client who never finished sending.
    if isinstance(error, HTTPException) or not isinstance(error, Exception):
        return "cancelled", None
    if isinstance(error, DeadlineError):
        return "timeout", None
    kind = next((name for kind, name in _REJECTIONS.items() if isinstance(error, kind)), None)
    if kind and not has_begun:
        return "rejected", kind
    # What is said of an invalid request, or by a bug, may quote the request.
    is_safe = isinstance(error, RequestError) and kind != "invalid"
    return "failed", str(error) if is_safe else kind or type(error).__name__


def _trace_id(request: Timeline | RequestSummary) -> str | None:
    return request.span.trace_id if isinstance(request, Timeline) else request.trace_id


def _attributes(summary: RequestSummary) -> Attributes:
    own = {
        "request_id": summary.id,
        **summary.model_dump(
            include={
                "client_request_id",
                "api",
                "outcome",
                "cached_tokens",
                "preemptions",
                "first_token_ms",
            },
            exclude_none=True,
        ),
        **{f"stage.{stage}_ms": ms for stage, ms in summary.stages_ms.items()},
    }
    return {
        "gen_ai.request.model": summary.model,
        "gen_ai.usage.input_tokens": summary.prompt_tokens,
        "gen_ai.usage.output_tokens": summary.completion_tokens,
        **{f"splitserve.{name}": value for name, value in own.items()},
    }


def _quote(prompt: Prompt) -> str:
    if isinstance(prompt, Conversation):
        prompt = "\n".join(f"{m.get('role')}: {m.get('content')}" for m in prompt.messages)
        prompt = prompt.replace(IMAGE_MARK, "[image]")
    return str(prompt[-_LOGGED_CHARACTERS:])[-_LOGGED_CHARACTERS:]
