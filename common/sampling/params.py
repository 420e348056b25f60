"""How a request picks its tokens and when it stops."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from msgspec import Struct

from splitserve.common.base.errors import ContextLengthError, InvalidRequestError
from splitserve.common.sampling.thinking_budget import ThinkingBudget

LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]

MAX_LOGPROBS = 128
MAX_STOP_TOKENS = 1024
MAX_BIASED_TOKENS = 4096
MAX_ALLOWED_TOKENS = 2**18
MAX_BAD_WORD_TOKENS = 2**14  # of all the words, in each spelling
MAX_CHOICES = 128
_MODES = None, *get_args(LogprobsMode)


@dataclass(frozen=True, slots=True)
class SamplingParams:
    max_tokens: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    prompt_logprobs: int | None = None
    allowed_token_ids: frozenset[int] = frozenset()  # empty allows all
    bad_word_ids: frozenset[tuple[int, ...]] = frozenset()
    thinking_budget: ThinkingBudget | None = None
    logprobs_mode: LogprobsMode | None = None  # None is raw
    return_routed_experts: bool = False  # they come with logprobs, from workers that record them

    def __post_init__(self) -> None:
        alternatives = f"from 0 to {MAX_LOGPROBS}"
        checks = {
            "max_tokens": (self.max_tokens >= (self.prompt_logprobs is None), "1 or more"),
            "temperature": (0 <= self.temperature < math.inf, "a finite number, 0 or more"),
            "top_k": (-1 <= self.top_k < 2**31, "a count of tokens, or 0 or -1 for all"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "seed": (-(2**63) <= self.seed < 2**63, "a signed 64-bit integer"),
            "logprobs": (0 <= (self.logprobs or 0) <= MAX_LOGPROBS, alternatives),
            "prompt_logprobs": (0 <= (self.prompt_logprobs or 0) <= MAX_LOGPROBS, alternatives),
            "logprobs_mode": (self.logprobs_mode in _MODES, "raw_logprobs or processed_logprobs"),
            "min_p": (0 <= self.min_p <= 1, "from 0 to 1"),
            "presence_penalty": (abs(self.presence_penalty) <= 2, "from -2 to 2"),
            "frequency_penalty": (abs(self.frequency_penalty) <= 2, "from -2 to 2"),
            "repetition_penalty": (0.01 <= self.repetition_penalty <= 100, "from 0.01 to 100"),
            "min_tokens": (0 <= self.min_tokens <= self.max_tokens, "from 0 to max_tokens"),
        }
        for name, (holds, rule) in checks.items():
            if not holds:
                raise InvalidRequestError(name, f"must be {rule}, not {getattr(self, name)!s:.100}")
        if len(self.stop_token_ids) > MAX_STOP_TOKENS:
            raise InvalidRequestError("stop_token_ids", f"at most {MAX_STOP_TOKENS} are allowed")
        if len(self.logit_bias) > MAX_BIASED_TOKENS:
            raise InvalidRequestError("logit_bias", f"may name {MAX_BIASED_TOKENS} tokens at most")
        if not all(abs(bias) <= 100 for bias in self.logit_bias.values()):
            raise InvalidRequestError("logit_bias", "each bias must be from -100 to 100")
        if len(self.allowed_token_ids) > MAX_ALLOWED_TOKENS:
            raise InvalidRequestError("allowed_token_ids", f"may be {MAX_ALLOWED_TOKENS} at most")
        if () in self.bad_word_ids or sum(map(len, self.bad_word_ids)) > MAX_BAD_WORD_TOKENS:
            raise InvalidRequestError("bad_words", f"must make 1 to {MAX_BAD_WORD_TOKENS} tokens")

    @property
    def processes_logprobs(self) -> bool:
        return self.logprobs is not None and self.logprobs_mode == "processed_logprobs"

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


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
        self.check_ids("logit_bias", params.logit_bias)
        self.check_ids("allowed_token_ids", params.allowed_token_ids)
        self.check_ids("bad_words", [token for word in params.bad_word_ids for token in word])
        if budget := params.thinking_budget:
            self.check_ids("thinking_token_budget", budget.closing_token_ids or [-1])
        self._check_that_a_token_is_left(params)

    def _check_that_a_token_is_left(self, params: SamplingParams) -> None:
        """Then only a grammar can leave a step with nothing to draw."""
        allowed, banned = params.allowed_token_ids, {word[-1] for word in params.bad_word_ids}

        def leaves_none(banned: set[int]) -> bool:
            return allowed <= banned if allowed else len(banned) >= self.vocab_size

        if leaves_none(banned):
            raise InvalidRequestError("bad_words", "must leave a token that ends none of them")
        if params.min_tokens and leaves_none(banned | params.stop_token_ids):
            raise InvalidRequestError("min_tokens", "needs a token that is not a stop token")

    def too_long(self, field: str, problem: str) -> ContextLengthError:
        limit = f"{self.max_length} tokens"
        if self.pool_tokens < self.max_model_len:
            limit += " here, the size of the KV pool (--kv-cache-gb)"
        return ContextLengthError(field, f"{problem}. {ContextLengthError.WORDS} {limit}")


class Sample(Struct, frozen=True, gc=False):
    token: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()
    experts: bytes = b""  # as in `TokenLogprobs`
    experts_per_layer: int = 0


class Routes(NamedTuple):
    """The columns after the logits in a row: the ids of each layer's experts, as their bits."""

    layers: int = 0
    per_layer: int = 0

    @property
    def width(self) -> int:
        return self.layers * self.per_layer


NO_ROUTES = Routes()
