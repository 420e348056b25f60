"""Joins a reply's thinking, its form and its tool calls into one grammar."""

import json
from dataclasses import dataclass

from splitserve.common.base.errors import InvalidRequestError
from splitserve.router.core.conversation import Tool
from splitserve.router.core.forms import MAX_GRAMMAR_BYTES, Form
from splitserve.router.core.json_input import Json
from splitserve.router.core.literals import quote
from splitserve.router.text.markup import ARGS, CALL_ID, THINK, UNTHINK, Markup, ToolFormat
from splitserve.router.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Draft:
    """A grammar that has yet to be checked."""

    field: str
    source: str  # the arguments of `compile_draft`, as JSON


def draft_grammar(form: Form | None, markup: Markup, tokenizer: Tokenizer) -> Draft | None:
    if markup.must_call:
        form = None  # it is the form of an answer, and this reply gives none
    elif form is None and not any(tool.strict for tool in markup.tools):
        return None
    field = "tools" if form is None else form.field
    grammars = _Assembly(markup, tokenizer).grammars(form)
    compact = json.dumps(grammars, ensure_ascii=False, separators=(",", ":"))
    if len(compact.encode()) > MAX_GRAMMAR_BYTES:
        raise InvalidRequestError(field, f"may have {MAX_GRAMMAR_BYTES} bytes in all")
    ids = {marker: tokenizer.added_id(marker) for marker in markup.markers}
    markers = {marker: token for marker, token in ids.items() if token is not None}
    source = {"grammars": grammars, "given": markup.given, "markers": markers}
    return Draft(field, json.dumps(source, ensure_ascii=False))


class _Assembly:
    """Its methods return Lark expressions, and note the rules and grammars that those need."""

    def __init__(self, markup: Markup, tokenizer: Tokenizer) -> None:
        self._markup = markup
        self._tokenizer = tokenizer
        self._rules = ["TEXT: /(?s:.*)/"]
        self._inner: list[Json] = []

    def grammars(self, form: Form | None) -> list[Json]:
        """The first refers to the others."""
        if form is not None and not self._markup.markers:
            return [form.grammar]
        answers = [] if form is None else [self._refer_to(form.grammar)]
        if (tool_format := self._markup.tool_format) is not None:
            with_text = form is None and not self._markup.must_call
            answers.append(self._calls(tool_format, with_text))
        answer = f"({' | '.join(answers)})"
        start = f"start: {self._after_thinking(answer)}"
        return [{"lark": "\n".join([start, *self._rules])}, *self._inner]

    def _after_thinking(self, answer: str) -> str:
        if self._markup.thinking == "never":
            return answer
        thought = rf'{self._text_through(UNTHINK)} "\n"? "\n"?'
        if self._markup.thinking == "optional":
            thought = f"({self._marker(THINK)} {thought})?"
        return f"{thought} {answer}"

    def _calls(self, form: ToolFormat, with_text: bool) -> str:
        self._rules.append("call: " + " | ".join(self._call(t, form) for t in self._markup.tools))
        opener, separator, padding = map(self._marker, (form.opener, form.separator, form.padding))
        opened = f"{padding} call {padding} {self._marker(form.closer)}"
        if form.in_a_list or form.opener_is_optional:
            again = f"{separator} call"
        else:
            again = f"{separator} {opener} {opened}"
        opened += f" ({again})*" if self._markup.several_calls else ""
        if form.in_a_list:
            opened = f'" "? "[" {opened} "]"'
        if form.opener_is_optional:
            calls = f"({opener})? {opened}"
            return rf"{calls} | /[^{{\s](?s:.*)/" if with_text else calls
        if with_text:
            return f"TEXT | {self._text_through(form.opener)} {opened}"
        return f"{opener} {opened}"

    def _call(self, tool: Tool, form: ToolFormat) -> str:
        schema = tool.parameters or {"additionalProperties": False}
        if not (tool.strict or self._markup.must_call):
            schema = {}
        # A grammar of its own, so that each `$ref` finds its definitions.
        arguments = self._refer_to({"schema": schema | {"type": "object"}, "tool": tool.name})
        if not form.name_first:
            head = f'{{"name": "{tool.name}", "{form.arguments_key}":'
            return f'{quote(head)} " "? {arguments} "}}"'
        has_ids = self._tokenizer.added_id(CALL_ID) is not None
        call_id = f"({self._marker(CALL_ID)} /[a-zA-Z0-9]{{9}}/)?" if has_ids else ""
        return f"{quote(tool.name)} {call_id} {self._marker(ARGS)} {arguments}"

    def _marker(self, text: str) -> str:
        """llguidance never matches a special token by its spelling."""
        if (token := self._tokenizer.added_id(text)) is not None and text.strip():
            return f"<[{token}]>"
        return quote(text) if text else ""

    def _text_through(self, marker: str) -> str:
        """The reply's parser sees a marker that is spelled out, so the grammar must too."""
        name = f"through_{len(self._rules)}"
        self._rules.append(f"{name}[lazy]: TEXT {quote(marker)}")
        if self._tokenizer.added_id(marker) is None:
            return name
        return f"({name} | TEXT {self._marker(marker)})"

    def _refer_to(self, grammar: Json) -> str:
        name = f"inner_{len(self._inner)}"
        self._inner.append(grammar | {"name": name})
        return f"@{name}"
