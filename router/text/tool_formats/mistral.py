"""Mistral: [TOOL_CALLS][{"name": "f", "arguments": {}}], or in later models f[ARGS]{}."""

from splitserve.router.core.json_input import Json
from splitserve.router.core.literals import quote
from splitserve.router.text.cursor import Cursor, Reading
from splitserve.router.text.lark_builder import LarkBuilder
from splitserve.router.text.tokenizer import Tokenizer
from splitserve.router.text.tool_formats.base import CallSink, ToolFormat, read_arguments
from splitserve.router.text.tool_formats.json_calls import JsonCalls

_ARGS, _CALL_ID = "[ARGS]", "[CALL_ID]"
_ID = "[a-zA-Z0-9]{9}"


class Mistral(JsonCalls):
    signature = r"\[TOOL_CALLS\][^\]]*probe_call"
    opener = "[TOOL_CALLS]"
    markers = (opener, _ARGS, _CALL_ID)
    more_members = f'(/, "id": "{_ID}"/)?'

    def for_tokenizer(self, tokenizer: Tokenizer) -> ToolFormat:
        return self if tokenizer.added_id(_ARGS) is None else MistralWithArgs()

    def write(self, calls: list[tuple[str, str]]) -> str:
        return f"{self.opener}[{', '.join(self.write_objects(calls))}]"

    def grammar_after_opener(self, lark: LarkBuilder, several: bool) -> str:
        return '" "? "[" call (", " call)* "]"' if several else '" "? "[" call "]"'


class MistralWithArgs(Mistral):
    def write(self, calls: list[tuple[str, str]]) -> str:
        return "".join(f"{self.opener}{name}{_ARGS}{arguments}" for name, arguments in calls)

    def read_call(self, cursor: Cursor, sink: CallSink) -> Reading[bool | None]:
        if not (name := (yield from cursor.word())):
            return (yield from super().read_call(cursor, sink))
        if (yield from cursor.accept(_CALL_ID)):
            yield from cursor.word()
        yield from cursor.accept(_ARGS)
        return (yield from read_arguments(cursor, sink, name))

    def call_grammar(self, lark: LarkBuilder, name: str, schema: Json) -> str:
        call_id = f"({lark.markup(_CALL_ID)} /{_ID}/)?" if _CALL_ID in lark.tokens else ""
        return f"{quote(name)} {call_id} {lark.markup(_ARGS)} {lark.arguments(schema, name)}"

    def grammar_after_opener(self, lark: LarkBuilder, several: bool) -> str:
        return f"call ({lark.markup(self.opener)} call)*" if several else "call"


FORMAT = Mistral()
