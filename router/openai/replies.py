"""Generated output in OpenAI's shapes, whole or in chunks."""

import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from splitserve.protos.v1.inference_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    GenerateResponse,
    Route,
    Usage,
)
from splitserve.router.openai.bodies import Body
from splitserve.router.served_model import ServedModel

Json = dict[str, Any]

_FINISH_REASONS = {FINISH_REASON_STOP: "stop", FINISH_REASON_LENGTH: "length"}
_LOWEST_LOGPROB = -9999.0  # JSON has no -inf


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, body: Body, model: ServedModel, with_logprobs: bool) -> None:
        self._body = body
        self._model = model
        self._with_logprobs = with_logprobs
        self._created = int(time.time())

    def whole(self, response: GenerateResponse) -> Json:
        choice = self._choice(response, self._whole_text(response.text))
        return self._envelope(response, self.whole_kind, [choice]) | {
            "usage": _usage(response.usage),
            "splitserve": _route(response.route),
        }

    def chunks(self, response: GenerateResponse) -> list[Json]:
        choice = self._choice(response, self._chunk_text(response.text))
        chunks = [self._envelope(response, self.chunk_kind, [choice])]
        if response.finish_reason:
            if self._body.stream_options and self._body.stream_options.include_usage:
                usage = {"usage": _usage(response.usage)}
                chunks.append(self._envelope(response, self.chunk_kind, []) | usage)
            for chunk in chunks:
                chunk["splitserve"] = _route(response.route)
        return chunks

    @abstractmethod
    def _whole_text(self, text: str) -> Json: ...

    @abstractmethod
    def _chunk_text(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, response: GenerateResponse) -> Json: ...

    def _envelope(self, response: GenerateResponse, kind: str, choices: list[Json]) -> Json:
        return {
            "id": f"{self.id_prefix}-{response.request_id}",
            "object": kind,
            "created": self._created,
            "model": self._model.name,
            "choices": choices,
        }

    def _choice(self, response: GenerateResponse, text: Json) -> Json:
        choice = {
            "index": 0,
            **text,
            "logprobs": self._logprobs(response) if self._with_logprobs else None,
            "finish_reason": _FINISH_REASONS.get(response.finish_reason),
        }
        if self._body.return_token_ids:
            choice["token_ids"] = list(response.token_ids)
        return choice


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_kind = chunk_kind = "text_completion"
    _offset = 0

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    _chunk_text = _whole_text

    def _logprobs(self, response: GenerateResponse) -> Json:
        tokens, offsets, tops = [], [], []
        for token, entry in zip(response.token_ids, response.logprobs, strict=True):
            tokens.append(self._spell(token))
            offsets.append(self._offset)
            self._offset += self._characters_started(token)
            top = {self._spell(c.token_id): max(c.logprob, _LOWEST_LOGPROB) for c in entry.top}
            tops.append(top | {tokens[-1]: entry.logprob})
        return {
            "tokens": tokens,
            "token_logprobs": [entry.logprob for entry in response.logprobs],
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def _spell(self, token: int) -> str:
        """Parts of characters are spelled in hex, so that they stay distinct as keys."""
        data = self._model.tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _characters_started(self, token: int) -> int:
        tokenizer = self._model.tokenizer
        data = b"" if tokenizer.is_special(token) else tokenizer.token_bytes(token)
        return sum(byte & 0xC0 != 0x80 for byte in data)


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"
    _role_sent = False

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _chunk_text(self, text: str) -> Json:
        role = {} if self._role_sent else {"role": "assistant"}
        self._role_sent = True
        return {"delta": {**role, "content": text}}

    def _logprobs(self, response: GenerateResponse) -> Json:
        content = [
            self._describe(token, entry.logprob)
            | {"top_logprobs": [self._describe(c.token_id, c.logprob) for c in entry.top]}
            for token, entry in zip(response.token_ids, response.logprobs, strict=True)
        ]
        return {"content": content}

    def _describe(self, token: int, logprob: float) -> Json:
        data = self._model.tokenizer.token_bytes(token)
        return {
            "token": data.decode(errors="replace"),
            "logprob": max(logprob, _LOWEST_LOGPROB),
            "bytes": list(data),
        }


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
        "prefill_dp_rank": route.prefill_dp_rank if route.prefill_worker else None,
        "decode_dp_rank": route.decode_dp_rank,
        "transport": route.transport or None,
        "transferred_bytes": route.transferred_bytes,
        "computed_prompt_tokens": route.computed_prompt_tokens,
        "borrowed_prompt_tokens": route.borrowed_prompt_tokens,
        "preemptions": route.preemptions,
        "timings": {f.name: round(getattr(timings, f.name), 2) for f in timings.DESCRIPTOR.fields},
    }
