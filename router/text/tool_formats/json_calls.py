"""What the formats share whose calls are {"name": ..., "arguments": {...}}."""

from splitserve.router.core.json_input import Json
from splitserve.router.core.literals import quote
from splitserve.router.text.arguments.literals import LiteralReader
from splitserve.router.text.arguments.notations import JSON
from splitserve.router.text.cursor import Cursor, Reading
from splitserve.router.text.lark_builder import LarkBuilder
from splitserve.router.text.tool_formats.base import CallSink, ToolFormat, read_arguments

_ARGUMENTS_KEYS = ("arguments", "parameters")


class JsonCalls(ToolFormat):
    """Models mix up each other's punctuation, so it reads more than any one format writes."""

    closer = ""
    arguments_key = "arguments"
    absent_arguments = "{}"
    more_members = ""  # in Lark, after the arguments

    def write_objects(self, calls: list[tuple[str, str]]) -> list[str]:
        return [f"{self._head(name)} {arguments}}}" for name, arguments in calls]

    def call_grammar(self, lark: LarkBuilder, name: str, schema: Json) -> str:
        arguments = lark.arguments(schema, name)
        return f'{quote(self._head(name))} " "? {arguments} {self.more_members} "}}"'

    def _head(self, name: str) -> str:
        return f'{{"name": "{name}", "{self.arguments_key}":'

    def read_after_opener(self, cursor: Cursor, sink: CallSink) -> Reading[bool]:
        in_a_list = yield from cursor.accept("[")
        sink.in_markup = sink.in_markup or (yield from cursor.sees("{"))
        if (is_complete := (yield from self.read_call(cursor, sink))) is None:
            return False
        while is_complete and not sink.is_done:
            if not (yield from cursor.accept(",")):
                yield from cursor.accept(";")
            is_complete = yield from self.read_call(cursor, sink)
        if is_complete is None:
            cursor.at = 0
            yield from cursor.accept("]" if in_a_list else "")
            yield from cursor.accept(self.closer)
            yield from cursor.skip()
            cursor.commit()
        return True

    def read_call(self, cursor: Cursor, sink: CallSink) -> Reading[bool | None]:
        """As `read_arguments`. Arguments that come before the name are held back for it."""
        members: dict[str, str] = {}
        sign = "{"
        while key := (yield from _key(cursor, sign)):
            if key in _ARGUMENTS_KEYS and "name" in members:
                name = members["name"].strip('"')
                if is_complete := (yield from read_arguments(cursor, sink, name)):
                    yield from _commit_other_members(cursor)
                return is_complete
            members[key], sign = (yield from _value(cursor)), ","
            if not members[key]:
                return None
        name = members.get("name", "").strip('"')
        arguments = next(filter(None, map(members.get, _ARGUMENTS_KEYS)), self.absent_arguments)
        is_call = name in sink.tools and arguments.startswith("{")
        if not (is_call and (yield from cursor.accept("}"))):
            return None
        cursor.commit()
        sink.start_call(name)
        sink.add_arguments(arguments)
        sink.end_call(True)
        return True


def _key(cursor: Cursor, sign: str) -> Reading[str]:
    """Of the member after that sign, or nothing."""
    start = cursor.at
    if (yield from cursor.accept(sign, '"')):
        key = yield from cursor.word()
        if key and (yield from cursor.accept('"', ":")):
            return key
    cursor.at = start
    return ""


def _value(cursor: Cursor) -> Reading[str]:
    yield from cursor.skip()
    start = cursor.at
    is_valid = yield from LiteralReader(cursor, lambda _: None, JSON).value()
    return cursor.since(start) if is_valid else ""


def _commit_other_members(cursor: Cursor) -> Reading[None]:
    while (yield from _key(cursor, ",")) and (yield from _value(cursor)):
        cursor.commit()
    cursor.at = 0
    yield from cursor.accept("}")
    cursor.commit()
