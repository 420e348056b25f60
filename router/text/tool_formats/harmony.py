"""Harmony, of gpt-oss: a reply is a series of messages, and each one's header says what it is.

The channel `analysis` is thinking, and the others are text. A message to=functions.NAME is a call.
"""

import re

from splitserve.router.core.json_input import Json
from splitserve.router.text.cursor import Cursor, Reading
from splitserve.router.text.lark_builder import LarkBuilder
from splitserve.router.text.tool_formats.base import CallSink, ToolFormat, read_arguments

_START, _CHANNEL, _CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
_MESSAGE, _END, _CALL = "<|message|>", "<|end|>", "<|call|>"
_NEXT_MESSAGE = f"{_END}{_START}assistant"
_NAMESPACE = "functions."
_MOST_HEADER_FIELDS = 8


class Harmony(ToolFormat):
    signature = re.escape(f"to={_NAMESPACE}probe_call") + r"[^{]*" + re.escape(_MESSAGE)
    opener, boundary = _CHANNEL, "<|"
    markers = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END)
    text_header = f"{_CHANNEL}final{_MESSAGE}"
    stop_tokens = (_CALL,)

    def write(self, calls: list[tuple[str, str]]) -> str:
        return f"{_CALL}{_START}assistant".join(
            f"{_CHANNEL}commentary to={_NAMESPACE}{name} {_CONSTRAIN}json{_MESSAGE}{arguments}"
            for name, arguments in calls
        )

    def length_of_calls(self, text: str) -> int:
        return len(text.partition(f"to={_NAMESPACE}")[2])

    def read(self, cursor: Cursor, sink: CallSink, at_start: bool) -> Reading[bool]:
        if (yield from cursor.accept(_END)) or (yield from cursor.accept(_CALL)):
            cursor.commit()
            return True
        sink.in_markup = (yield from cursor.sees(_START)) or (yield from cursor.sees(_CHANNEL))
        sink.in_markup = sink.in_markup or (at_start and (yield from cursor.sees("to=")))
        return sink.in_markup and (yield from self.read_after_opener(cursor, sink))

    def read_after_opener(self, cursor: Cursor, sink: CallSink) -> Reading[bool]:
        """From the start of a header, whose fields come in any order."""
        fields: dict[str, str] = {}
        for _ in range(_MOST_HEADER_FIELDS):
            if (yield from cursor.accept(_MESSAGE)) or not (yield from cursor.peek()):
                break
            for mark in (_START, _CHANNEL, _CONSTRAIN, "to=", ""):
                if (yield from cursor.accept(mark)):
                    fields.setdefault(mark, (yield from cursor.word()))
                    break
        else:
            return False
        if "to=" in fields:
            name = fields["to="].removeprefix(_NAMESPACE)
            return (yield from read_arguments(cursor, sink, name)) is not None
        cursor.commit()
        if fields.get(_CHANNEL) == "analysis":
            yield from sink.read_thinking()
        return True

    def call_grammar(self, lark: LarkBuilder, name: str, schema: Json) -> str:
        # The model names the recipient after the channel, and the template before it.
        recipient, channel = f" to={_NAMESPACE}{name}", f"{_CHANNEL}commentary"
        header = f"({lark.markup(channel + recipient)} | {lark.markup(recipient + channel)})"
        kind = f'(" json" | " "? {lark.markup(f"{_CONSTRAIN}json")})?'
        return f"{header} {kind} {lark.markup(_MESSAGE)} {lark.arguments(schema, name)}"

    def grammar_after_opener(self, lark: LarkBuilder, several: bool) -> str:
        return "call"  # which a stop token ends

    def answer_grammar(self, lark: LarkBuilder, calls: str, with_text: bool) -> str:
        if not with_text:
            return calls
        header = lark.markup(f"{_CHANNEL}commentary{_MESSAGE}")
        preamble = f"{header} {lark.text_through(_NEXT_MESSAGE)}"
        return f"({preamble})? ({calls} | {lark.markup(self.text_header)} TEXT)"


FORMAT = Harmony()
