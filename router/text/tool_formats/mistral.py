"""Mistral: [TOOL_CALLS][{"name": "f", "arguments": {}}], or in later models f[ARGS]{}."""

from splitserve.router.core.json_input import Json
from splitserve.router.core.literals import quote
from splitserve.router.text.cursor import Cursor, Reading
from splitserve.router.text.lark_builder import LarkBuilder
from splitserve.router.text.tokenizer import Tokenizer
from splitserve.router.text.tool_formats.base import CallSink, ToolFormat
from splitserve.router.text.tool_formats.json_calls import JsonCalls, read_arguments

_ARGS, _CALL_ID = "[ARGS]", "[CALL_ID]"


class Mistral(JsonCalls):
    signature = r"\[TOOL_CALLS\][^\]]*probe_call"
    opener = "[TOOL_CALLS]"
    markers = (_ARGS, _CALL_ID)

    def for_tokenizer(self, tokenizer: Tokenizer) -> ToolFormat:
        return self if tokenizer.added_id(_ARGS) is None else MistralWithArgs()

    def write(self, calls: list[tuple[str, str]]) -> str:
        return f"{self.opener}[{', '.join(self.write_objects(calls))}]"

    def grammar_after_opener(self, lark: LarkBuilder, several: bool) -> str:
        return '" "? "[" call (", " call)* "]"' if several else '" "? "[" call "]"'


class MistralWithArgs(Mistral):
    def write(self, calls: list[tuple[str, str]]) -> str:
        return "".join(f"{self.opener}{name}{_ARGS}{arguments}" for name, arguments in calls)

    def read_call(self, cursor: Cursor, sink: CallSink) -> Reading[bool]:
        if not (name := (yield from cursor.word())):
            return (yield from super().read_call(cursor, sink))
        if (yield from cursor.accept(_CALL_ID)):
            yield from cursor.word()
        yield from cursor.accept(_ARGS)
        return (yield from read_arguments(cursor, sink, name))

    def call_grammar(self, lark: LarkBuilder, name: str, schema: Json) -> str:
        has_ids = lark.tokenizer.added_id(_CALL_ID) is not None
        call_id = f"({lark.marker(_CALL_ID)} /[a-zA-Z0-9]{{9}}/)?" if has_ids else ""
        return f"{quote(name)} {call_id} {lark.marker(_ARGS)} {lark.json(schema, name)}"

    def grammar_after_opener(self, lark: LarkBuilder, several: bool) -> str:
        return f"call ({lark.marker(self.opener)} call)*" if several else "call"


FORMAT = Mistral()
