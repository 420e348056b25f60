"""Renders a reply's events as a message of content blocks."""

from math import inf
from typing import cast

from msgspec import Raw, Struct, to_builtins

from splitserve.router.api.anthropic import answers
from splitserve.router.api.anthropic.bodies import MessagesBody
from splitserve.router.core.events import CallArguments, Finish, ReplyUpdate, Text, Thinking
from splitserve.router.core.json_input import Json
from splitserve.router.core.request import Request
from splitserve.router.http.blocks import Block, BlockRenderer, event_line, named_event
from splitserve.router.http.generation import server_sent_event
from splitserve.router.http.opaque import to_opaque
from splitserve.router.http.route_field import Route
from splitserve.router.text.served_model import ServedModel

# The type of a block's deltas, and the key of their text.
_DELTAS = {
    Text: ("text_delta", "text"),
    Thinking: ("thinking_delta", "thinking"),
    CallArguments: ("input_json_delta", "partial_json"),
}
_DELTA_LINE = event_line("content_block_delta")
_INCOMPLETE_INPUT = "INVALID_JSON"  # the key under which Anthropic advises to keep such text


class MessageRenderer(BlockRenderer):
    _message: answers.Message

    def __init__(self, body: MessagesBody, request: Request, model: ServedModel) -> None:
        super().__init__()
        self._model = request.model or model.name
        self._max_tokens = body.max_tokens or inf
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        # The open block's event, which each token only fills in.
        self._event: Json = {}
        self._delta: Json = {}
        self._key = ""
        self._is_omitted = False

    def begin(self, first: ReplyUpdate) -> bytes:
        self._message = answers.Message(f"msg_{first.request_id}", self._model, [], _usage(first))
        return named_event({"type": "message_start", "message": self._message})

    def open(self, block: Block) -> bytes:
        kind, self._key = _DELTAS[block.kind]
        self._is_omitted = self._omits_thinking and block.kind is Thinking
        self._delta = {"type": kind}
        self._event = {"type": "content_block_delta", "index": block.index, "delta": self._delta}
        empty: answers.Content = answers.TextContent("")
        if block.call:
            empty = answers.ToolUseContent(block.call.id, block.call.name, {})
        elif block.kind is Thinking:
            empty = answers.ThinkingContent("", "")
        start = {"type": "content_block_start", "index": block.index, "content_block": empty}
        return named_event(start)

    def extend(self, text: str) -> bytes:
        # Empty deltas keep a client from taking a long thought for a stalled stream.
        self._delta[self._key] = "" if self._is_omitted else text
        return _DELTA_LINE + server_sent_event(self._event)

    def close(self, block: Block) -> bytes:
        self._message.content.append(content := self._content(block))
        stop = named_event({"type": "content_block_stop", "index": block.index})
        if block.call and not block.is_complete and not block.text:
            return self.extend("{") + stop  # clients take no input at all for a whole, empty one
        if not isinstance(content, answers.ThinkingContent):
            return stop
        signature = {"type": "signature_delta", "signature": content.signature}
        return named_event(self._event | {"delta": signature}) + stop

    def conclude(self, last: ReplyUpdate, finish: Finish) -> None:
        assert last.route is not None
        message = self._message
        message.usage, message.splitserve = _usage(last), Route.of(last.route)
        message.stop_reason = self._stop_reason(finish)
        if message.stop_reason == "stop_sequence":
            message.stop_sequence = finish.stop_string

    def end_stream(self, error: Struct | None) -> bytes:
        if error is not None:
            return named_event(to_builtins(error))
        message = self._message
        ending = {
            "type": "message_delta",
            "delta": {"stop_reason": message.stop_reason, "stop_sequence": message.stop_sequence},
            "usage": message.usage,
            "splitserve": message.splitserve,
        }
        return named_event(ending) + named_event({"type": "message_stop"})

    def whole(self, last: ReplyUpdate) -> answers.Message:
        return self._message

    def _content(self, block: Block) -> answers.Content:
        text = block.text
        if block.call:
            given = cast(Json, Raw(text)) if block.is_complete else {_INCOMPLETE_INPUT: text}
            return answers.ToolUseContent(block.call.id, block.call.name, given)
        if block.kind is Text:
            return answers.TextContent(text)
        shown, hidden = ("", text) if self._omits_thinking else (text, "")
        return answers.ThinkingContent(shown, to_opaque(hidden))

    def _stop_reason(self, finish: Finish) -> answers.StopReason:
        if finish.reason == "length" and self._message.usage.output_tokens < self._max_tokens:
            return "model_context_window_exceeded"
        # Clients know no other sign that a call is not whole, so a malformed one gets it too.
        if finish.reason == "length" or not all(block.is_complete for block in self.blocks):
            return "max_tokens"
        if finish.reason == "tool_calls":
            return "tool_use"
        return "end_turn" if finish.stop_string is None else "stop_sequence"


def _usage(update: ReplyUpdate) -> answers.MessageUsage:
    assert update.usage is not None
    prompt, cached = update.usage.prompt_tokens, update.usage.cached_tokens
    thinking = answers.ThinkingUsage(update.thinking_tokens)
    return answers.MessageUsage(
        prompt - cached, cached, 0, update.usage.completion_tokens, thinking
    )
