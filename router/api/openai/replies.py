"""Generated output in OpenAI's shapes. A whole reply is its chunks, joined."""

import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from splitserve.protos.v1.inference_pb2 import FinishReason, GenerateResponse, Route, Usage
from splitserve.router.api.openai.logprobs import (
    ChatLogprobs,
    CompletionLogprobs,
    prompt_logprobs,
    scored_prompt,
)
from splitserve.router.api.openai.options import GenerationBody
from splitserve.router.core.json_input import Json
from splitserve.router.core.request import Request
from splitserve.router.text.served_model import ServedModel

_ROUTE_COUNTS = (
    "decode_dp_rank", "transferred_bytes", "computed_prompt_tokens", "borrowed_prompt_tokens",
    "preemptions", "failovers", "migrations", "recomputed_tokens",
)  # fmt: skip
_REASONS = {n: name.removeprefix("FINISH_REASON_").lower() for name, n in FinishReason.items() if n}


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]
    logprobs_type: ClassVar[type[CompletionLogprobs | ChatLogprobs]]

    def __init__(self, body: GenerationBody, request: Request, model: ServedModel) -> None:
        self._body = body
        self._request = request
        self._model = model
        # What is read for every token is kept here, as other objects will have left the cache.
        self._name = model.name
        self._includes_usage = body.includes_usage
        self._usage_so_far = request.usage_in_every_message
        self._has_logprobs = "logprobs" in request.sampling
        self._has_extras = body.return_token_ids or body.prompt_logprobs is not None
        self._created = int(time.time())
        self._begun: set[int] = set()
        self._scored: set[int] = set()
        self._scores: dict[int, CompletionLogprobs | ChatLogprobs] = {}
        self._collected: dict[int, Json] = {}

    def chunks(self, response: GenerateResponse) -> list[Json]:
        chunks = [self._envelope(response, self.chunk_kind, [self._choice(response)])]
        is_last = response.HasField("route")
        if self._includes_usage:
            chunks[0]["usage"] = _usage(response.usage) if self._usage_so_far else None
            if is_last:
                usage = {"usage": _usage(response.usage)}
                chunks.append(self._envelope(response, self.chunk_kind, []) | usage)
        return [c | {"splitserve": _route(response.route)} for c in chunks] if is_last else chunks

    def collect(self, response: GenerateResponse) -> None:
        _join(self._collected.setdefault(response.index, {}), self._choice(response))

    def whole(self, last: GenerateResponse) -> Json:
        choices = [choice for _, choice in sorted(self._collected.items())]
        summary = {"usage": _usage(last.usage), "splitserve": _route(last.route)}
        return self._envelope(last, self.whole_kind, choices) | summary

    @abstractmethod
    def _content(self, response: GenerateResponse) -> Json: ...

    def _logprobs(self, response: GenerateResponse) -> Json:
        if response.index not in self._scores:
            self._scores[response.index] = self.logprobs_type(self._model.tokenizer, self._request)
        return self._scores[response.index].describe(response)

    def _envelope(self, response: GenerateResponse, kind: str, choices: list[Json]) -> Json:
        return {
            "id": f"{self.id_prefix}-{response.request_id}",
            "object": kind,
            "created": self._created,
            "model": self._name,
            "choices": choices,
        }

    def _choice(self, response: GenerateResponse) -> Json:
        choice = {
            "index": response.index,
            **self._content(response),
            "logprobs": self._logprobs(response) if self._has_logprobs else None,
            "finish_reason": _REASONS.get(response.finish_reason),
        }
        self._begun.add(response.index)
        if self._has_extras:
            self._add_extras(choice, response)
        return choice

    def _add_extras(self, choice: Json, response: GenerateResponse) -> None:
        if self._body.return_token_ids:
            choice["token_ids"] = list(response.token_ids)
        if (alternatives := self._body.prompt_logprobs) is not None and response.prompt_logprobs:
            scored = scored_prompt(response, first=response.index not in self._scored)
            choice["prompt_logprobs"] = prompt_logprobs(self._model.tokenizer, scored, alternatives)
            self._scored.add(response.index)


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_kind = chunk_kind = "text_completion"
    logprobs_type = CompletionLogprobs

    def _content(self, response: GenerateResponse) -> Json:
        return {"text": response.text}


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"
    logprobs_type = ChatLogprobs

    def whole(self, last: GenerateResponse) -> Json:
        whole = super().whole(last)
        for choice in whole["choices"]:
            message = choice["message"] = choice.pop("delta")
            calls: dict[int, Json] = {}
            for part in message.get("tool_calls", ()):
                _join(calls.setdefault(part.pop("index"), {}), part)
            if calls:
                message |= {"tool_calls": [*calls.values()], "content": message["content"] or None}
            if "prompt_logprobs" in choice:  # vLLM gives a chat's once, beside the choices
                whole["prompt_logprobs"] = choice.pop("prompt_logprobs")
        return whole

    def _content(self, response: GenerateResponse) -> Json:
        delta: Json = {} if response.index in self._begun else {"role": "assistant"}
        delta["content"] = response.text
        if response.reasoning_content:
            delta["reasoning_content"] = response.reasoning_content
        for call in response.tool_calls:
            part: Json = {"index": call.index, "function": {"arguments": call.arguments}}
            if call.name:
                part |= {"id": call.id, "type": "function"}
                part["function"]["name"] = call.name
            delta.setdefault("tool_calls", []).append(part)
        return {"delta": delta}


def _join(whole: Json, part: Json) -> None:
    """As a client joins chunks: texts and lists grow, and any other value is replaced."""
    for name, value in part.items():
        before: Any = whole.get(name)
        if isinstance(before, dict):
            _join(before, value)
        elif isinstance(before, str | list):
            whole[name] += value
        else:
            whole[name] = value


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _route(route: Route) -> Json:
    timings = route.timings
    return {
        "prefill_worker": route.prefill_worker or None,
        "decode_worker": route.decode_worker,
        "transport": route.transport or None,
        "prefill_dp_rank": route.prefill_dp_rank if route.prefill_worker else None,
        **{name: getattr(route, name) for name in _ROUTE_COUNTS},
        "drafted_tokens": list(route.drafted_tokens),
        "accepted_tokens": list(route.accepted_tokens),
        "timings": {f.name: round(getattr(timings, f.name), 2) for f in timings.DESCRIPTOR.fields},
    }
