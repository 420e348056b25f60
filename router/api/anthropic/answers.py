"""What the routes answer."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from splitserve.router.core.json_input import Json
from splitserve.router.http.route_field import Route

StopReason = Literal[
    "end_turn", "stop_sequence", "tool_use", "max_tokens", "model_context_window_exceeded"
]


class TextContent(Struct, tag="text"):
    text: str


class ThinkingContent(Struct, tag="thinking"):
    thinking: str
    signature: str


class ToolUseContent(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


Content = TextContent | ThinkingContent | ToolUseContent


class ThinkingUsage(Struct):
    thinking_tokens: int


class MessageUsage(Struct):
    """The three counts of input add up to the prompt."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingUsage


class Message(Struct, tag="message"):
    id: str
    model: str
    content: list[Content]
    usage: MessageUsage
    role: Literal["assistant"] = "assistant"
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    splitserve: Route | UnsetType = UNSET


class MessageTokens(Struct):
    input_tokens: int


class MessageErrorDetails(Struct):
    type: str
    message: str
    details: Json | UnsetType = UNSET


class MessageError(Struct, tag="error"):
    error: MessageErrorDetails
