"""What `LLM` returns: a `Result` that can also be read as vLLM's `RequestOutput`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from splitserve.client.results import Choice, Logprob, Result


@dataclass(frozen=True, slots=True, kw_only=True)
class RankedLogprob:
    logprob: float
    rank: int | None
    """From 1. None for a token that is not among those that `logprobs` asked for."""
    decoded_token: str


Logprobs = dict[int, RankedLogprob]  # of one position: its own token first, then the likeliest


@dataclass(frozen=True, slots=True, kw_only=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str
    logprobs: list[Logprobs] | None
    cumulative_logprob: float | None


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestOutput(Result):
    prompt: str | None
    """As given, or as the chat template wrote it. None for token ids."""
    prompt_token_ids: list[int] = field(repr=False)
    _token_texts: dict[int, str] = field(repr=False)

    finished = True

    @classmethod
    def of(
        cls,
        result: Result,
        prompt: str | None,
        decode: Callable[[list[int]], str],
        options: Mapping[str, Any],
    ) -> Self:
        """`result` has the prompt's ids. Its choices keep them only if the `options` ask."""
        scored = [at for c in result.choices for at in (*c.logprobs, *c.prompt_logprobs) if at]
        tokens = {token for at in scored for token in (at.token_id, *at.top)}
        values = {own.name: getattr(result, own.name) for own in fields(result)}
        is_scored = options.get("prompt_logprobs") is not None
        if not (is_scored or options.get("echo") or options.get("return_prompt_token_ids")):
            values["choices"] = [replace(choice, prompt_token_ids=[]) for choice in result.choices]
        return cls(
            **values,
            prompt=prompt,
            prompt_token_ids=result.choices[0].prompt_token_ids,
            _token_texts={token: decode([token]) for token in tokens},
        )

    @property
    def outputs(self) -> list[CompletionOutput]:
        """It raises the request's error, which a script for vLLM would not look for."""
        if self.error:
            raise self.error
        return list(map(self._completion, self.choices))

    @property
    def prompt_logprobs(self) -> list[Logprobs | None] | None:
        return [self._ranked(at) if at else None for at in self.choices[0].prompt_logprobs] or None

    @property
    def num_cached_tokens(self) -> int | None:
        return self.usage.cached_tokens if self.usage else None

    def _completion(self, choice: Choice) -> CompletionOutput:
        scored = choice.logprobs
        return CompletionOutput(
            index=choice.index,
            text=choice.text,
            token_ids=choice.token_ids,
            finish_reason=choice.finish_reason,
            logprobs=list(map(self._ranked, scored)) or None,
            cumulative_logprob=sum(at.logprob for at in scored) if scored else None,
        )

    def _ranked(self, at: Logprob) -> Logprobs:
        ranks, texts = {token: rank for rank, token in enumerate(at.top, 1)}, self._token_texts
        return {
            token: RankedLogprob(logprob=logprob, rank=ranks.get(token), decoded_token=texts[token])
            for token, logprob in ({at.token_id: at.logprob} | at.top).items()
        }
