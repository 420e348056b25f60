"""vLLM's prompts and sampling parameters, as the prompts and options of our `LLM`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NotRequired, TypedDict

from splitserve.common.base.errors import InvalidRequestError


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]


@dataclass(slots=True, kw_only=True)
class StructuredOutputsParams:
    """At most one may be set."""

    json: Mapping[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    """The `Options` of the same names, but with vLLM's defaults in place of the model's."""

    n: int = 1
    max_tokens: int | None = 16
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    stop: str | Sequence[str] | None = None
    include_stop_str_in_output: bool = False
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    thinking_token_budget: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    detokenize: bool = True
    """It has no effect, as the text is always there."""

    def options(self) -> dict[str, Any]:
        options = _set_fields(self)
        if forms := options.pop("structured_outputs", None):
            options |= {
                "json_schema" if k == "json" else k: v for k, v in _set_fields(forms).items()
            }
        options.pop("detokenize", None)
        return options


Params = SamplingParams | Sequence[SamplingParams] | None


def options_for_each(params: Params, prompts: int) -> list[dict[str, Any]]:
    if params is None or isinstance(params, SamplingParams):
        return [params.options() if params else {}] * prompts
    if not all(isinstance(one, SamplingParams) for one in params):
        raise TypeError("sampling_params must be a SamplingParams, or a list of them")
    if len(params) != prompts:
        raise ValueError(f"there are {prompts} prompts, and {len(params)} sampling_params")
    return [one.options() for one in params]


def unwrap_prompt(prompt: Any) -> tuple[Any, dict[str, Any]]:
    """The text or the ids of a `TextPrompt` or a `TokensPrompt`, and the options in it."""
    if not isinstance(prompt, Mapping):
        return prompt, {}
    rest = {key: value for key, value in prompt.items() if value is not None}
    text, ids = rest.pop("prompt", None), rest.pop("prompt_token_ids", None)
    if unknown := rest.keys() - {"cache_salt"}:
        raise InvalidRequestError(str(unknown.pop()), "is not supported in a prompt")
    return text if ids is None else ids, rest


def text_of(prompt: Any) -> str | None:
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    return text if isinstance(text, str) else None


def _set_fields(params: Any) -> dict[str, Any]:
    values = {field.name: getattr(params, field.name) for field in fields(params)}
    return {name: value for name, value in values.items() if value is not None}
