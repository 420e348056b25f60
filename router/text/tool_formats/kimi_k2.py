"""Kimi K2: a call is named by its id, which is functions.NAME:NUMBER."""

import re

from splitserve.router.text.cursor import Cursor, Reading
from splitserve.router.text.lark_builder import LarkBuilder
from splitserve.router.text.tool_formats.marked_calls import MarkedCalls

_NAMESPACE = "functions."


class Kimi(MarkedCalls):
    signature = re.escape("<|tool_call_argument_begin|>")  # a template may show only the id

    def call_id(self, name: str, number: int) -> str:
        return f"{_NAMESPACE}{name}:{number}"

    def write_head(self, name: str, number: int) -> str:
        return super().write_head(self.call_id(name, number), number)

    def read_name(self, cursor: Cursor) -> Reading[str]:
        name = yield from cursor.word()
        if (yield from cursor.accept(":")):
            yield from cursor.word()
        return name.removeprefix(_NAMESPACE)

    def head_grammar(self, lark: LarkBuilder, name: str) -> str:
        before = lark.markup(f"{self.before_name}{_NAMESPACE}{name}:")
        return f"{before} /[0-9]{{1,5}}/ {lark.markup(self.after_name)}"


FORMAT = Kimi(
    opener="<|tool_calls_section_begin|>",
    before_name="<|tool_call_begin|>",
    after_name="<|tool_call_argument_begin|>",
    after_arguments="<|tool_call_end|>",
    closer="<|tool_calls_section_end|>",
)
