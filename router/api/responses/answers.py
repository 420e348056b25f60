"""What the routes answer."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from splitserve.router.core.json_input import Json
from splitserve.router.http.logprobs import TokenLogprob
from splitserve.router.http.route_field import Route

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputText(Struct, tag="output_text"):
    text: str
    logprobs: list[TokenLogprob]
    annotations: list[Json] = []


class InputText(Struct, tag="input_text"):
    text: str


class InputImage(Struct, tag="input_image"):
    image_url: str
    detail: str = "auto"


class SummaryText(Struct, tag="summary_text"):
    text: str


class OutputItem(Struct):
    id: str
    status: ItemStatus


class MessageOutput(OutputItem, tag="message"):
    role: str
    content: list[OutputText | InputText | InputImage]


class ReasoningOutput(OutputItem, tag="reasoning"):
    summary: list[SummaryText]
    encrypted_content: str | UnsetType = UNSET


class CallOutput(OutputItem):
    call_id: str
    name: str
    namespace: str | UnsetType


class FunctionCallOutput(CallOutput, tag="function_call"):
    arguments: str


class CustomCallOutput(CallOutput, tag="custom_tool_call"):
    input: str


class CompactionOutput(OutputItem, tag="compaction"):
    encrypted_content: str


Output = MessageOutput | ReasoningOutput | FunctionCallOutput | CustomCallOutput


class InputDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputDetails(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: InputDetails
    output_tokens_details: OutputDetails


class IncompleteDetails(Struct):
    reason: Literal["max_output_tokens", "malformed_tool_call"]


class Failure(Struct):
    code: str
    message: str


class Response(Struct, kw_only=True):
    id: str = ""
    object: Literal["response"] = "response"
    created_at: int
    completed_at: int | None = None
    status: Literal[ItemStatus, "failed"] = "in_progress"
    incomplete_details: IncompleteDetails | None = None
    error: Failure | None = None
    model: str
    output: list[Output]
    usage: ResponseUsage | None = None
    store: bool
    splitserve: Route | UnsetType = UNSET
    # The rest is the request, with its defaults.
    previous_response_id: str | None
    instructions: str | None
    tools: list[Json]
    tool_choice: str | Json
    parallel_tool_calls: bool
    max_tool_calls: int | None
    text: Json
    reasoning: Json
    max_output_tokens: int | None
    temperature: float
    top_p: float
    presence_penalty: float
    frequency_penalty: float
    top_logprobs: int
    metadata: Json
    safety_identifier: str | None
    prompt_cache_key: str | None
    truncation: Literal["disabled"] = "disabled"
    background: bool = False
    service_tier: Literal["default"] = "default"


class Compaction(Struct):
    id: str
    created_at: int
    output: list[MessageOutput | CompactionOutput]
    usage: ResponseUsage | None
    splitserve: Route | UnsetType
    object: Literal["response.compaction"] = "response.compaction"


class InputTokens(Struct):
    input_tokens: int
    object: Literal["response.input_tokens"] = "response.input_tokens"


class Deleted(Struct):
    id: str
    object: Literal["response"] = "response"
    deleted: bool = True
