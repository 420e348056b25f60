"""Llama 3: {"name": "f", "parameters": {}}, at the start of a reply or after <|python_tag|>."""

from splitserve.router.core.literals import quote
from splitserve.router.text.cursor import Cursor, Reading
from splitserve.router.text.lark_builder import LarkBuilder
from splitserve.router.text.thinking_formats import THINK_TAGS
from splitserve.router.text.tool_formats.base import CallSink
from splitserve.router.text.tool_formats.json_calls import JsonCalls


class Llama3(JsonCalls):
    signature = r'\{\s*"name":\s*"probe_call",\s*"parameters"'
    opener = "<|python_tag|>"
    markers = (opener,)
    arguments_key = "parameters"
    absent_arguments = ""  # with no opener, an object that only has a name is likely an answer

    def write(self, calls: list[tuple[str, str]]) -> str:
        return "; ".join(self.write_objects(calls))

    def length_of_calls(self, text: str) -> int:
        return max(super().length_of_calls(text), len(text.partition("{")[2]))

    def read(self, cursor: Cursor, sink: CallSink, at_start: bool) -> Reading[bool]:
        sink.in_markup = yield from cursor.accept(self.opener)
        return (sink.in_markup or at_start) and (yield from self.read_after_opener(cursor, sink))

    def grammar_after_opener(self, lark: LarkBuilder, several: bool) -> str:
        return 'call ("; " call)*' if several else "call"

    def answer_grammar(self, lark: LarkBuilder, calls: str, with_text: bool) -> str:
        calls = f"({lark.markup(self.opener)})? {calls}"
        if not with_text:
            return calls
        # Text must not swallow markup that is spelled out, after which the parser would see a call.
        markup = f"{quote(THINK_TAGS.start)} TEXT | TEXT {quote(self.opener)} TEXT"
        lark.rules.append(rf"ANSWER: /[^{{\s](?s:.*)/ & ~({markup})")
        return f"{calls} | ANSWER"


FORMAT = Llama3()
