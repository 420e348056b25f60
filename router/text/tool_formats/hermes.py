"""Hermes and Qwen: <tool_call>{"name": "f", "arguments": {}}</tool_call>."""

from splitserve.router.text.lark_builder import LarkBuilder
from splitserve.router.text.tool_formats.json_calls import JsonCalls


class Hermes(JsonCalls):
    signature = r"<tool_call>\s*\{[^<]*probe_call"
    opener, closer = "<tool_call>", "</tool_call>"
    markers = (opener, closer)
    listing = '<tool_call>\n{"name": <function-name>'  # in SmolLM3's template

    def write(self, calls: list[tuple[str, str]]) -> str:
        return "\n".join(f"{self.opener}\n{c}\n{self.closer}" for c in self.write_objects(calls))

    def grammar_after_opener(self, lark: LarkBuilder, several: bool) -> str:
        one = rf'"\n" call "\n" {lark.markup(self.closer)}'
        return rf'{one} ("\n" {lark.markup(self.opener)} {one})*' if several else one


FORMAT = Hermes()
