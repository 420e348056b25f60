"""The fields that completions and chats share."""

from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field

from splitserve.common.base.errors import InvalidRequestError
from splitserve.common.sampling.params import MAX_BIASED_TOKENS, LogprobsMode
from splitserve.router.api.openai.structured_output import StructuredOutputFields
from splitserve.router.api.openai.unsupported import OF_STREAM_OPTIONS
from splitserve.router.core.request import Prompt, PromptBatch, Request
from splitserve.router.http.bodies import WHOLE, Integer, Items, JsonObject
from splitserve.router.http.options import Salt, SamplingBody


def _few_enough_biases(biases: object) -> object:
    """Before they are read, or each of a great many bad ones would make an error."""
    if isinstance(biases, dict) and len(biases) > MAX_BIASED_TOKENS:
        raise InvalidRequestError("logit_bias", f"may name {MAX_BIASED_TOKENS} tokens at most")
    return biases


class StreamOptions(JsonObject):
    unsupported = OF_STREAM_OPTIONS

    include_usage: bool | None = None
    """End with a chunk that has the usage and no choices."""
    continuous_usage_stats: bool | None = None
    """With include_usage, every chunk has the usage so far."""


class GenerationBody(StructuredOutputFields, SamplingBody):
    synonyms: ClassVar[dict[str, str]] = {
        "max_new_tokens": "max_tokens",
        "min_new_tokens": "min_tokens",
        "sampling_seed": "seed",
        "no_stop_trim": "include_stop_str_in_output",
        "extra_key": "cache_salt",
    }

    max_tokens: Integer | None = None
    """The most tokens in each choice. Default: 16, and in a chat all that fits."""
    max_completion_tokens: Annotated[int, Field(ge=0), WHOLE] | None = None
    """The same, and it goes first."""
    n: Integer | None = None
    """Choices for each prompt, from 1 to 128."""
    best_of: Integer | None = None
    """Only the value of n is supported."""
    logit_bias: Annotated[dict[str, float], BeforeValidator(_few_enough_biases)] | None = None
    """From token ids to numbers, from -100 to 100, that are added to their logits."""
    allowed_token_ids: Items[int] | None = None
    """Only these tokens may be generated."""
    bad_words: Items[str] | None = None
    """The tokens of these words are never generated in a row."""
    stop: str | Items[str] | None = None
    """The text ends before the first of these."""
    stop_token_ids: Items[int] | None = None
    """Tokens that end a choice, beside the model's own."""
    include_stop_str_in_output: bool | None = None
    """The text ends after the stop string or stop token."""
    skip_special_tokens: bool | None = None
    """Leave special tokens out of the text. Default: true."""
    add_special_tokens: bool | None = None
    """Let the tokenizer add its special tokens. Default: to a text, and not to a chat."""
    prompt_logprobs: Integer | None = None
    """Score the prompt's tokens, with this many alternatives each."""
    logprobs_mode: LogprobsMode | None = None
    """Whether logprobs are the model's own, or of the distribution that was sampled."""
    return_routed_experts: bool | None = None
    """Add routed_experts to each choice. Not for streams."""
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    """Add token_ids to each choice, and prompt_token_ids."""
    max_new_tokens: Integer | None = None
    """SGLang's name of max_tokens."""
    min_new_tokens: Integer | None = None
    """SGLang's name of min_tokens."""
    sampling_seed: Integer | None = None
    """SGLang's name of seed."""
    no_stop_trim: bool | None = None
    """SGLang's name of include_stop_str_in_output."""
    extra_key: Salt | None = None
    """SGLang's name of cache_salt."""

    @property
    def includes_usage(self) -> bool:
        return bool(self.stream and self.stream_options and self.stream_options.include_usage)

    def _request(
        self,
        given: Prompt | PromptBatch,
        max_tokens: int | None,
        logprobs: int | None,
        echo: bool = False,
    ) -> Request:
        n = 1 if self.n is None else self.n
        if self.best_of not in (None, 1, n):
            raise InvalidRequestError("best_of", "is supported only if it equals n")
        if self.return_routed_experts and self.stream:
            raise InvalidRequestError("return_routed_experts", "cannot be combined with stream")
        limits = (self.max_completion_tokens, self.max_tokens, max_tokens)
        sampling = {
            "max_tokens": next((limit for limit in limits if limit is not None), None),
            "logprobs": logprobs,
            "prompt_logprobs": self.prompt_logprobs,
            "logprobs_mode": self.logprobs_mode,
            "return_routed_experts": self.return_routed_experts or None,
            "logit_bias": self._biases() or None,
        }
        continuous = self.stream_options and self.stream_options.continuous_usage_stats
        return self.request_for(
            given,
            sampling,
            stop=[self.stop] if isinstance(self.stop, str) and self.stop else list(self.stop or ()),
            stop_token_ids=self.stop_token_ids or [],
            n=n,
            echo=echo,
            structured_output=self.structured_output(),
            add_special_tokens=self.add_special_tokens,
            skip_special_tokens=self.skip_special_tokens is not False,
            include_stop_str_in_output=bool(self.include_stop_str_in_output),
            usage_in_every_message=self.includes_usage and bool(continuous),
            allowed_token_ids=self.allowed_token_ids,
            bad_words=self.bad_words or [],
            return_prompt_token_ids=bool(self.return_token_ids),
        )

    def _biases(self) -> dict[int, float]:
        biases = self.logit_bias or {}
        try:
            return {int(token): bias for token, bias in biases.items()}
        except ValueError:
            raise InvalidRequestError("logit_bias", "its keys must be token ids") from None
