"""The `splitserve` field, which a reply has in every API."""

from typing import Any, Self

from msgspec import Struct

from splitserve.protos.v1 import inference_pb2


class WeightChange(Struct):
    """From the token at that position of its output on, a choice is from other weights."""

    choice: int
    position: int
    weight_version: str


class Route(Struct):
    """How a request was served."""

    prefill_worker: str | None
    decode_worker: str
    transport: str | None
    prefill_dp_rank: int | None
    decode_dp_rank: int
    transferred_bytes: int
    computed_prompt_tokens: int
    borrowed_prompt_tokens: int
    preemptions: int
    failovers: int
    migrations: int
    recomputed_tokens: int
    drafted_tokens: list[int]
    accepted_tokens: list[int]
    weight_version: str
    weight_changes: list[WeightChange]
    timings: dict[str, float]

    @classmethod
    def of(cls, route: inference_pb2.Route) -> Self:
        phases = route.timings.DESCRIPTOR.fields_by_name
        converted: dict[str, Any] = {
            "prefill_worker": route.prefill_worker or None,
            "transport": route.transport or None,
            "prefill_dp_rank": route.prefill_dp_rank if route.prefill_worker else None,
            "drafted_tokens": list(route.drafted_tokens),
            "accepted_tokens": list(route.accepted_tokens),
            "weight_changes": [
                WeightChange(c.choice, c.position, c.weight_version) for c in route.weight_changes
            ],
            "timings": {name: round(getattr(route.timings, name), 2) for name in phases},
        }
        return cls(**{name: getattr(route, name) for name in cls.__struct_fields__} | converted)
