"""What the formats share whose calls are a name and arguments between fixed markers."""

import re
from dataclasses import dataclass
from functools import cached_property

from splitserve.common.base.errors import InvalidRequestError
from splitserve.router.core.json_input import Json, read_object
from splitserve.router.text.arguments.literals import write_literals
from splitserve.router.text.arguments.notations import JSON, Notation, Tags
from splitserve.router.text.arguments.tags import write_tags
from splitserve.router.text.cursor import Cursor, Reading
from splitserve.router.text.lark_builder import LarkBuilder
from splitserve.router.text.markers import markers_in
from splitserve.router.text.tool_formats.base import CallSink, ToolFormat, read_arguments


@dataclass(frozen=True, kw_only=True)
class MarkedCalls(ToolFormat):
    """opener start CALL separator CALL closer, where a CALL is
    before_name NAME after_name ARGUMENTS after_arguments.

    These are written and enforced exactly. Reading ignores their white space, and needs nothing
    that follows the arguments.
    """

    opener: str
    start: str = ""
    before_name: str = ""
    after_name: str = ""
    notation: Notation = JSON
    after_arguments: str = ""
    separator: str = ""
    closer: str = ""
    listing: str = ""
    stop_tokens: tuple[str, ...] = ()

    sample_arguments = '{"PARAMETER": "VALUE"}'

    @cached_property
    def signature(self) -> str:  # type: ignore[override]
        beginning = self.write([("probe_call", '{"probe_key": 1}')]).partition("probe_key")[0]
        return r"\s*".join(map(re.escape, beginning.split()))

    @cached_property
    def markers(self) -> tuple[str, ...]:  # type: ignore[override]
        return markers_in(self.write([("f", '{"a": "b"}')] * 2))

    def write(self, calls: list[tuple[str, str]]) -> str:
        each = (
            self.write_head(name, number) + self._written(arguments) + self.after_arguments
            for number, (name, arguments) in enumerate(calls)
        )
        return f"{self.opener}{self.start}{self.separator.join(each)}{self.closer}"

    def write_head(self, name: str, number: int) -> str:
        return f"{self.before_name}{name}{self.after_name}"

    def _written(self, text: str) -> str:
        if self.notation == JSON:
            return text
        try:
            arguments = read_object(text, "messages")
        except InvalidRequestError:
            arguments = {"unparsed": text}
        if isinstance(self.notation, Tags):
            return write_tags(arguments, self.notation)
        return write_literals(arguments, self.notation)

    def read_after_opener(self, cursor: Cursor, sink: CallSink) -> Reading[bool]:
        yield from cursor.accept(*self.start.split())
        if (is_complete := (yield from self._read_call(cursor, sink))) is None:
            return False
        while is_complete and not sink.is_done:
            yield from cursor.accept(*self.after_arguments.split())
            cursor.commit()
            yield from cursor.accept(*self.separator.split())
            is_complete = yield from self._read_call(cursor, sink)
        if is_complete is None:
            cursor.at = 0
            yield from cursor.accept(*self.closer.split())
            yield from cursor.skip()
            cursor.commit()
        return True

    def _read_call(self, cursor: Cursor, sink: CallSink) -> Reading[bool | None]:
        if not (yield from cursor.accept(*self.before_name.split())):
            return None
        name = yield from self.read_name(cursor)
        if not (yield from cursor.accept(*self.after_name.split())):
            return None
        return (yield from read_arguments(cursor, sink, name, self.notation))

    def read_name(self, cursor: Cursor) -> Reading[str]:
        return cursor.word()

    def call_grammar(self, lark: LarkBuilder, name: str, schema: Json) -> str:
        arguments = lark.arguments(schema, name, self.notation)
        return f"{self.head_grammar(lark, name)} {arguments} {lark.markup(self.after_arguments)}"

    def head_grammar(self, lark: LarkBuilder, name: str) -> str:
        return lark.markup(self.write_head(name, 0))

    def grammar_after_opener(self, lark: LarkBuilder, several: bool) -> str:
        more = f"({lark.markup(self.separator)} call)*" if several else ""
        # Some templates, and so their models, leave out the closer or end with a line break.
        ending = lark.markup(self.closer or "\n")
        return f"{lark.markup(self.start)} call {more} ({ending})?"
