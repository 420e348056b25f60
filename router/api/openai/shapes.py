"""What the routes answer, for the OpenAPI document."""

from typing import Literal

from pydantic import BaseModel


class ErrorDetails(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class Error(BaseModel):
    error: ErrorDetails


class PromptDetails(BaseModel):
    cached_tokens: int


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class Route(BaseModel):
    prefill_worker: str | None
    decode_worker: str
    transport: str | None
    prefill_dp_rank: int | None
    decode_dp_rank: int
    transferred_bytes: int
    computed_prompt_tokens: int
    borrowed_prompt_tokens: int
    preemptions: int
    failovers: int
    migrations: int
    recomputed_tokens: int
    drafted_tokens: list[int]
    accepted_tokens: list[int]
    timings: dict[str, float]


class RankedToken(BaseModel):
    logprob: float
    rank: int | None
    decoded_token: str


PromptLogprobs = list[dict[str, RankedToken] | None]


class _Choice(BaseModel):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"]
    token_ids: list[int] = []


class _Generation(BaseModel):
    id: str
    object: str
    created: int
    model: str
    usage: Usage
    splitserve: Route


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None
    prompt_logprobs: PromptLogprobs = []


class Completion(_Generation):
    choices: list[CompletionChoice]


class Candidate(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class ChosenToken(Candidate):
    top_logprobs: list[Candidate]


class ChatLogprobs(BaseModel):
    content: list[ChosenToken]


class FunctionCall(BaseModel):
    name: str
    arguments: str


class ToolCall(BaseModel):
    id: str
    type: Literal["function"]
    function: FunctionCall


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = []


class ChatChoice(_Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(_Generation):
    choices: list[ChatChoice]
    prompt_logprobs: PromptLogprobs = []


class Tokens(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Text(BaseModel):
    prompt: str


class Model(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class Models(BaseModel):
    object: Literal["list"]
    data: list[Model]


class Health(BaseModel):
    status: Literal["ok", "degraded"]
    unavailable: dict[str, str] = {}
