"""How a request picks its tokens and when it stops."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from splitserve.common.errors import InvalidRequestError

MAX_LOGPROBS = 20
MAX_STOP_TOKENS = 1024


@dataclass(frozen=True, slots=True)
class SamplingParams:
    max_tokens: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None

    def __post_init__(self) -> None:
        checks = {
            "max_tokens": (self.max_tokens >= 1, "1 or more"),
            "temperature": (0 <= self.temperature < math.inf, "a finite number, 0 or more"),
            "top_k": (-1 <= self.top_k < 2**31, "a count of tokens, or 0 or -1 for all"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "seed": (-(2**63) <= self.seed < 2**63, "a signed 64-bit integer"),
            "logprobs": (0 <= (self.logprobs or 0) <= MAX_LOGPROBS, f"from 0 to {MAX_LOGPROBS}"),
        }
        for field, (holds, rule) in checks.items():
            if not holds:
                raise InvalidRequestError(field, f"must be {rule}, not {getattr(self, field)}")
        if len(self.stop_token_ids) > MAX_STOP_TOKENS:
            raise InvalidRequestError("stop_token_ids", f"at most {MAX_STOP_TOKENS} are allowed")


@dataclass(frozen=True, slots=True)
class Limits:
    """What a worker can take. The router checks it at the door, and the worker again."""

    vocab_size: int
    max_model_len: int
    pool_tokens: int

    @property
    def max_length(self) -> int:
        return min(self.max_model_len, self.pool_tokens)

    def check_ids(self, field: str, ids: Collection[int]) -> None:
        for extreme in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= extreme < self.vocab_size:
                raise InvalidRequestError(
                    field,
                    f"token id {extreme} is outside the vocabulary, 0 to {self.vocab_size - 1}",
                )

    def check_prompt(self, prompt: list[int], field: str = "prompt") -> None:
        if not prompt:
            raise InvalidRequestError(field, "must not be empty")
        if len(prompt) >= self.max_length:
            raise self.too_long(field, f"{len(prompt)} tokens leave no room for a reply")
        self.check_ids(field, prompt)

    def check_sampling(self, prompt: list[int], params: SamplingParams) -> None:
        if len(prompt) + params.max_tokens > self.max_length:
            asked = f"{params.max_tokens} tokens after a prompt of {len(prompt)} do not fit"
            raise self.too_long("max_tokens", asked)
        self.check_ids("stop_token_ids", params.stop_token_ids)

    def too_long(self, field: str, problem: str) -> InvalidRequestError:
        if self.pool_tokens < self.max_model_len:
            limit = f"the KV pool of {self.pool_tokens} tokens (--kv-cache-gb)"
        else:
            limit = f"the context of {self.max_model_len} tokens"
        return InvalidRequestError(field, f"{problem} in {limit}")


@dataclass(frozen=True, slots=True)
class Sample:
    token: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()
