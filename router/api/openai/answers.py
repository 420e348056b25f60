"""What the routes answer. A streamed chunk has the shape of a whole reply, with less in it."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from splitserve.router.core.events import FinishReason
from splitserve.router.http.logprobs import TokenLogprob
from splitserve.router.http.route_field import Route


class RankedToken(Struct):
    logprob: float
    rank: int | None
    decoded_token: str


PromptLogprobs = list[dict[str, RankedToken] | None]


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class FunctionCall(Struct):
    name: str | UnsetType = UNSET
    arguments: str = ""


class CustomCall(Struct):
    name: str | UnsetType = UNSET
    input: str = ""


class ToolCall(Struct):
    """In a stream it has an index, and only a call's first part has its id, type and name."""

    index: int | UnsetType = UNSET
    id: str | UnsetType = UNSET
    type: Literal["function", "custom"] | UnsetType = UNSET
    function: FunctionCall | UnsetType = UNSET
    custom: CustomCall | UnsetType = UNSET


class AssistantMessage(Struct):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | None = ""
    reasoning: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[ToolCall] | UnsetType = UNSET


class CompletionChoice(Struct):
    index: int
    text: str = ""
    logprobs: CompletionLogprobs | None = None
    finish_reason: FinishReason | None = None
    token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET
    routed_experts: str | UnsetType | None = UNSET


class ChatChoice(Struct):
    """It has a delta in a stream, and otherwise a message."""

    index: int
    delta: AssistantMessage | UnsetType = UNSET
    logprobs: ChatLogprobs | None = None
    finish_reason: FinishReason | None = None
    token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET
    message: AssistantMessage | UnsetType = UNSET
    routed_experts: str | UnsetType | None = UNSET


AnswerChoice = CompletionChoice | ChatChoice


class PromptDetails(Struct):
    cached_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class Generation(Struct):
    id: str
    object: str
    created: int
    model: str
    choices: list[Any]
    usage: Usage | UnsetType | None = UNSET
    splitserve: Route | UnsetType = UNSET
    resume_point: str | UnsetType = UNSET  # of a chunk, which gets it as it is sent


class Completion(Generation):
    choices: list[CompletionChoice]


class ChatCompletion(Generation):
    choices: list[ChatChoice]
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET


class Tokens(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(Struct):
    prompt: str


class ModelCard(Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int | None  # None while no worker is ready
    parent: str | None  # of an adapter, the model that it adapts


class Version(Struct):
    version: str


class ModelList(Struct):
    object: Literal["list"]
    data: list[ModelCard]
