"""Turns one request's wire messages into deltas, events and a result."""

import struct
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from typing import Any

from splitserve.client.results import (
    Choice,
    Delta,
    Event,
    EventKind,
    FinishReason,
    Logprob,
    Result,
    Route,
    ToolCall,
    Usage,
)
from splitserve.common.base.errors import RequestError, UnavailableError
from splitserve.protos.v1 import inference_pb2 as wire

_REASONS: dict[int, FinishReason] = {
    wire.FINISH_REASON_STOP: "stop",
    wire.FINISH_REASON_LENGTH: "length",
    wire.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


class Record:
    """One thread may add to it while another reads or ends it. It holds one reply at most."""

    def __init__(self, on_delta: Callable[[], object] = lambda: None) -> None:
        self.deltas: list[Delta] = []
        self.events = [Event(kind="submitted", time=time.monotonic())]
        self.result: Result | None = None
        self._on_delta = on_delta
        self._last = wire.GenerateResponse()
        self._echoing: set[int] = set()
        self._lock = threading.RLock()

    def mark(self, kind: EventKind) -> None:
        """Only the first of a kind counts."""
        with self._lock:
            if self.result is None and all(event.kind != kind for event in self.events):
                self.events.append(Event(kind=kind, time=time.monotonic()))

    def add(self, response: wire.GenerateResponse) -> None:
        with self._lock:
            if self.result is None:
                if response.token_ids:
                    self.mark("first_token")
                self._last = response
                self.deltas.append(self._delta(response))
                self._on_delta()

    def end(self, error: RequestError | None = None, cancelled: bool = False) -> Result:
        """Only the first end counts."""
        with self._lock:
            if self.result is None:
                complete = self._last.HasField("usage")
                if not (complete or error or cancelled):
                    error = UnavailableError("the reply broke off")
                self.mark("failed" if error else "finished" if complete else "cancelled")
                self.result = Result(
                    request_id=self._last.request_id,
                    choices=self._choices("error" if error else "cancelled"),
                    usage=Usage(**_values(self._last.usage, Usage)) if complete else None,
                    route=_route(self._last.route) if complete else None,
                    events=list(self.events),
                    error=error,
                )
            return self.result

    def _delta(self, response: wire.GenerateResponse) -> Delta:
        scored: list[Logprob | None] = [
            *_logprobs(response.prompt_token_ids, response.prompt_logprobs)
        ]
        if scored and response.index not in self._echoing:
            self._echoing.add(response.index)
            scored[0] = None
        return Delta(
            index=response.index,
            text=response.text,
            token_ids=list(response.token_ids),
            finish_reason=_REASONS.get(response.finish_reason),
            logprobs=_logprobs(response.token_ids, response.logprobs),
            reasoning_content=response.reasoning_content,
            tool_calls=[ToolCall(**_values(call, ToolCall)) for call in response.tool_calls],
            prompt_token_ids=list(response.prompt_token_ids),
            prompt_logprobs=scored,
        )

    def _choices(self, unfinished: FinishReason) -> list[Choice]:
        parts = defaultdict(list)
        for delta in self.deltas:
            parts[delta.index].append(delta)
        return [_sum(index, parts[index], unfinished) for index in range(max(parts, default=0) + 1)]


def _sum(index: int, deltas: list[Delta], unfinished: FinishReason) -> Choice:
    calls = defaultdict(list)
    for part in (part for delta in deltas for part in delta.tool_calls):
        calls[part.index].append(part)
    return Choice(
        index=index,
        text="".join(delta.text for delta in deltas),
        token_ids=[token for delta in deltas for token in delta.token_ids],
        finish_reason=(deltas[-1].finish_reason if deltas else None) or unfinished,
        logprobs=[entry for delta in deltas for entry in delta.logprobs],
        reasoning_content="".join(delta.reasoning_content for delta in deltas),
        tool_calls=[_whole_call(parts) for parts in calls.values()],
        prompt_token_ids=[token for delta in deltas for token in delta.prompt_token_ids],
        prompt_logprobs=[entry for delta in deltas for entry in delta.prompt_logprobs],
    )


def _whole_call(parts: list[ToolCall]) -> ToolCall:
    return replace(parts[0], arguments="".join(part.arguments for part in parts))


def _logprobs(tokens: Iterable[int], entries: Iterable[wire.TokenLogprobs]) -> list[Logprob]:
    return [
        Logprob(
            token_id=token,
            logprob=at.logprob,
            top={c.token_id: c.logprob for c in at.top},
            routed_experts=_experts(at),
        )
        for token, at in zip(tokens, entries, strict=False)  # there are none unless asked for
    ]


def _experts(entry: wire.TokenLogprobs) -> list[list[int]] | None:
    if not entry.routed_experts:
        return None
    return list(map(list, struct.iter_unpack(f"<{entry.experts_per_layer}H", entry.routed_experts)))


def _route(route: wire.Route) -> Route:
    names = route.timings.DESCRIPTOR.fields_by_name
    converted: dict[str, Any] = {
        "prefill_worker": route.prefill_worker or None,
        "transport": route.transport or None,
        "drafted_tokens": list(route.drafted_tokens),
        "accepted_tokens": list(route.accepted_tokens),
        "weight_changes": [(c.choice, c.position, c.weight_version) for c in route.weight_changes],
        "timings": {name: getattr(route.timings, name) for name in names},
    }
    return Route(**_values(route, Route) | converted)


def _values(message: object, kind: Any) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in fields(kind)}
