"""What `/v1/activity` says of requests. None of it is their text."""

from collections.abc import Iterable
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from splitserve.protos.v1.inference_pb2 import Route
from splitserve.router.telemetry.timeline import Timeline

Outcome = Literal["running", "ok", "cancelled", "rejected", "timeout", "failed"]


class _Shape(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class RequestMove(_Shape):
    kind: Literal["failover", "migration"]
    at_ms: float
    worker: str
    """The decode worker that it left."""


class RequestSummary(_Shape):
    id: str
    """The `id` of its response ends with this."""
    client_request_id: str | None
    """Its X-Request-Id, if the client sent one."""
    trace_id: str | None
    api: str
    tenant: str | None
    resumed: bool
    """Whether its client gave a resume point."""
    model: str
    """Empty if it was refused before its model was known."""
    received_at: float
    """In seconds since 1970."""
    outcome: Outcome
    reason: str | None
    """Why it was rejected, or why it failed."""
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    prefill_worker: str | None
    decode_worker: str | None
    transport: str | None
    transferred_bytes: int
    transfer_ms: float
    """Reading them, mostly during the prefill."""
    preemptions: int
    moves: list[RequestMove]
    stages_ms: dict[str, float]
    """In order. They add up to `first_token_ms`."""
    first_token_ms: float | None
    total_ms: float

    @classmethod
    def of(
        cls, timeline: Timeline, outcome: Outcome = "running", reason: str | None = None
    ) -> Self:
        """For a batch, the workers and their transfer are those of the first prompt to answer."""
        route = next(iter(timeline.routes.values()), None) or Route()
        return cls(
            id=timeline.id,
            client_request_id=timeline.client_request_id,
            trace_id=timeline.span.trace_id,
            api=timeline.api,
            tenant=timeline.tenant or None,
            resumed=timeline.is_resumed,
            model=timeline.model,
            received_at=timeline.received_at,
            outcome=outcome,
            reason=reason,
            prompt_tokens=timeline.usage.prompt_tokens,
            cached_tokens=timeline.usage.cached_tokens,
            completion_tokens=timeline.usage.completion_tokens,
            prefill_worker=route.prefill_worker or None,
            decode_worker=route.decode_worker or timeline.decode_worker,
            transport=route.transport or None,
            transferred_bytes=route.transferred_bytes,
            transfer_ms=round(route.timings.transfer_ms, 2),
            preemptions=route.preemptions,
            moves=[RequestMove(kind=k, at_ms=_ms(at), worker=w) for k, at, w in timeline.moves],
            stages_ms={stage: _ms(seconds) for stage, seconds in timeline.stages.items()},
            first_token_ms=None if timeline.first_token is None else _ms(timeline.first_token),
            total_ms=_ms(timeline.elapsed),
        )


class Transfers(_Shape):
    source: str
    target: str
    transport: str
    handoffs: int = 0
    bytes: int = 0
    seconds: float = 0


class Activity(_Shape):
    requests: list[RequestSummary]
    """Newest first."""
    transfers: list[Transfers]
    """Between each pair of workers, over the requests that the router remembers."""


def transfers_of(requests: Iterable[RequestSummary]) -> list[Transfers]:
    pairs: dict[tuple[str, str, str], Transfers] = {}
    for request in requests:
        source, target, transport = request.prefill_worker, request.decode_worker, request.transport
        if source and target and transport and request.transfer_ms:
            reader = request.moves[0].worker if _moved_later(request) else target
            if (key := (source, reader, transport)) not in pairs:
                pairs[key] = Transfers(source=source, target=reader, transport=transport)
            pairs[key].handoffs += 1
            pairs[key].bytes += request.transferred_bytes
            pairs[key].seconds += request.transfer_ms / 1000
    return [pairs[key] for key in sorted(pairs)]


def _moved_later(request: RequestSummary) -> bool:
    """Then the worker that read its prompt is not the one that finished it."""
    return bool(request.moves) and request.moves[0].at_ms > (request.first_token_ms or 0)


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 2)
