"""What a caller gets back."""

from dataclasses import dataclass, field
from typing import Any, Literal

from splitserve.common.base.errors import RequestError

FinishReason = Literal["stop", "length", "tool_calls", "cancelled", "error"]
EventKind = Literal["submitted", "admitted", "first_token", "finished", "cancelled", "failed"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Logprob:
    """From the model's own logits, unless `logprobs_mode` says otherwise."""

    token_id: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens, best first."""
    routed_experts: list[list[int]] | None = None
    """Each layer's, at the position that predicted this token."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall:
    """In a `Delta` it is the next part of a call, and only the first has the id and the name."""

    index: int
    id: str
    name: str
    arguments: str
    """A JSON object, or a custom tool's text."""
    custom: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Delta:
    """What one choice has gained since its previous delta."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    logprobs: list[Logprob]
    reasoning_content: str
    tool_calls: list[ToolCall]
    prompt_token_ids: list[int]
    """Only with `echo`, `prompt_logprobs` or `return_prompt_token_ids`."""
    prompt_logprobs: list[Logprob | None]
    """None for the prompt's first token, which nothing predicts."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Choice(Delta):
    """One whole continuation: the sum of its deltas."""

    finish_reason: FinishReason

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning_content:
            message["reasoning_content"] = self.reasoning_content
        if self.tool_calls:
            message["tool_calls"] = list(map(_past_call, self.tool_calls))
        return message


def _past_call(call: ToolCall) -> dict[str, Any]:
    kind, key = ("custom", "input") if call.custom else ("function", "arguments")
    return {"id": call.id, "type": kind, kind: {"name": call.name, key: call.arguments}}


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    """Prompt tokens that no worker had to compute."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Route:
    """How the request was served."""

    prefill_worker: str | None
    """None after a local prefill, as is `transport`."""
    decode_worker: str
    transport: str | None
    transferred_bytes: int
    computed_prompt_tokens: int
    borrowed_prompt_tokens: int
    preemptions: int
    failovers: int
    migrations: int
    recomputed_tokens: int
    drafted_tokens: list[int]
    """With speculation, at each position of a draft, as is `accepted_tokens`."""
    accepted_tokens: list[int]
    weight_version: str
    """Of the weights that it began with."""
    weight_changes: list[tuple[int, int, str]]
    """Each has a choice, a position in its output, and the version of the weights from there on."""
    timings: dict[str, float]
    """The server's own, in milliseconds."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    kind: EventKind
    time: float
    """By `time.monotonic` in this process."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """`usage` and `route` are None if the request was cancelled or failed."""

    request_id: str
    choices: list[Choice]
    usage: Usage | None
    route: Route | None = field(repr=False)
    events: list[Event] = field(repr=False)
    error: RequestError | None
    """Only in the results of a batch. Everything else raises it."""

    @property
    def text(self) -> str:
        """Of the first choice."""
        return self.choices[0].text

    @property
    def token_ids(self) -> list[int]:
        """Of the first choice."""
        return self.choices[0].token_ids

    @property
    def finish_reason(self) -> FinishReason:
        """Of the first choice."""
        return self.choices[0].finish_reason
