"""What the formats share whose calls are {"name": ..., "arguments": {...}}."""

from typing import ClassVar

import msgspec

from splitserve.router.core.json_input import Json
from splitserve.router.core.literals import quote
from splitserve.router.text.cursor import Cursor, Reading
from splitserve.router.text.lark_builder import LarkBuilder
from splitserve.router.text.tool_formats.base import CallSink, ToolFormat


class _WrittenCall(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


class JsonCalls(ToolFormat):
    """Models mix up each other's punctuation, so it reads more than any one format writes."""

    closer: ClassVar[str] = ""
    arguments_key: ClassVar[str] = "arguments"
    absent_arguments: ClassVar[str] = "{}"

    def write_objects(self, calls: list[tuple[str, str]]) -> list[str]:
        return [f"{self._head(name)} {arguments}}}" for name, arguments in calls]

    def call_grammar(self, lark: LarkBuilder, name: str, schema: Json) -> str:
        return f'{quote(self._head(name))} " "? {lark.json(schema, name)} "}}"'

    def _head(self, name: str) -> str:
        return f'{{"name": "{name}", "{self.arguments_key}":'

    def read_after_opener(self, cursor: Cursor, sink: CallSink) -> Reading[bool]:
        in_a_list = yield from cursor.accept("[")
        if not (yield from self._commit_call(cursor, sink)):
            return False
        while not sink.is_done:
            if not (yield from cursor.accept(",")):
                yield from cursor.accept(";")
            if not (yield from self._commit_call(cursor, sink)):
                cursor.at = 0
                yield from cursor.accept("]" if in_a_list else "")
                yield from cursor.accept(self.closer)
                yield from cursor.skip()
                cursor.commit()
                break
        return True

    def _commit_call(self, cursor: Cursor, sink: CallSink) -> Reading[bool]:
        yield from cursor.skip()
        sink.in_markup = True
        if is_call := (yield from self.read_call(cursor, sink)):
            cursor.commit()
        sink.in_markup = False
        return is_call

    def read_call(self, cursor: Cursor, sink: CallSink) -> Reading[bool]:
        if not sink.must_call:
            try:
                call = msgspec.json.decode((yield from cursor.json_object()), type=_WrittenCall)
            except (msgspec.DecodeError, RecursionError):
                return False
            arguments = bytes(call.arguments or call.parameters).decode()
            return _report_whole(sink, call.name, arguments or self.absent_arguments)
        if not (yield from cursor.accept("{", '"name"', ":", '"')):
            return False
        name = yield from cursor.word()
        if not (yield from cursor.accept('"', ",", f'"{self.arguments_key}"', ":")):
            return False
        if is_call := (yield from read_arguments(cursor, sink, name)):
            yield from cursor.accept("}")
        return is_call


def read_arguments(cursor: Cursor, sink: CallSink, name: str) -> Reading[bool]:
    """A call is held back until it is known to be well formed, unless a grammar forces it."""
    if not sink.must_call:
        return _report_whole(sink, name, (yield from cursor.json_object()))
    if name in sink.tools:
        sink.start_call(name)
        if (yield from cursor.json_object(sink.add_arguments)):
            sink.end_call()
    return name in sink.tools


def _report_whole(sink: CallSink, name: str, arguments: str) -> bool:
    try:
        msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return False
    if name in sink.tools:
        sink.start_call(name)
        sink.add_arguments(arguments)
        sink.end_call()
    return name in sink.tools
