"""What a caller can ask for. An option that is None is unset."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypedDict

Prompt = str | Sequence[int]
# Messages in OpenAI's shape, or the text of one message from the user.
Conversation = str | Sequence[Mapping[str, Any]]


class HasJsonSchema(Protocol):
    """Such as a pydantic model's class."""

    def model_json_schema(self) -> dict[str, Any]: ...


class _TextOptions(TypedDict, total=False):
    add_special_tokens: bool | None
    """Default: to a text, and not to a conversation, whose template writes its own."""


class Options(_TextOptions, total=False):
    max_tokens: int | None
    """Default: until the context is full."""
    min_tokens: int | None
    n: int | None
    """How many choices to generate."""
    temperature: float | None
    """0 is greedy."""
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    allowed_token_ids: Sequence[int] | None
    """Only these tokens may be generated."""
    bad_words: Sequence[str] | None
    """The tokens of these words are never generated in a row."""
    stop: str | Sequence[str] | None
    """The text ends before the first of these."""
    include_stop_str_in_output: bool | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    """Default: they are left out of the text."""
    logprobs: int | None
    """Reports each token's log probability, and this many of the likeliest tokens."""
    prompt_logprobs: int | None
    """The same for the prompt. `max_tokens` may then be 0."""
    logprobs_mode: str | None
    """`processed_logprobs` are of the distribution that was sampled, and not of the model's own."""
    return_routed_experts: bool | None
    """Scores the prompt and the output, with `routed_experts` in each `Logprob`."""
    echo: bool | None
    """Each choice's text starts with the prompt."""
    return_prompt_token_ids: bool | None
    """Each choice has the prompt's tokens."""
    json_object: bool | None
    """The output is a JSON object. At most one of this and the next four may be set."""
    json_schema: Mapping[str, Any] | str | HasJsonSchema | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None
    """In Lark or GBNF syntax."""
    lora: str | None
    """The name of an adapter to use."""
    cache_salt: str | None
    """Only requests with the same salt share cached prompts."""
    priority: int | None
    """Lower goes first."""
    timeout: float | None
    """Seconds in which the whole reply must be generated."""


class TokenizeOptions(_TextOptions, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    """In OpenAI's shape, or just the `function` of each."""
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    """The model goes on with the last turn, and does not begin a new one."""
    reasoning_effort: str | None
    """`none` turns thinking off. `minimal` to `max` turn it on, at the template's nearest level."""


class ChatOptions(Options, TokenizeOptions, total=False):
    tool_choice: str | Mapping[str, Any] | None
    """`auto`, `none`, `required`, a tool's name, or OpenAI's way to name one or several."""
    parallel_tool_calls: bool | None
    thinking_token_budget: int | None
    """The thinking is closed after this many tokens."""
