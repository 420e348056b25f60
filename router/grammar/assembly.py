"""Joins a reply's thinking, its form and its tool calls into one grammar."""

import json
from dataclasses import dataclass

from splitserve.common.base.errors import InvalidRequestError
from splitserve.router.core.conversation import Tool
from splitserve.router.core.json_input import Json
from splitserve.router.core.structured_output import MAX_GRAMMAR_BYTES, StructuredOutput
from splitserve.router.text.lark_builder import LarkBuilder
from splitserve.router.text.markup import ReplyMarkup
from splitserve.router.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class GrammarSource:
    """A grammar that has yet to be checked."""

    field: str
    source: str  # the arguments of `compile_grammar`, as JSON


def assemble_grammar(
    form: StructuredOutput | None, markup: ReplyMarkup, tokenizer: Tokenizer
) -> GrammarSource | None:
    if markup.must_call:
        form = None  # it is the form of an answer, and this reply gives none
    elif form is None and not (markup.withholds_tools or any(t.strict for t in markup.tools)):
        return None
    field = "tools" if form is None else form.field
    grammars = _grammars(form, markup, lark := LarkBuilder(tokenizer, markup.markers))
    compact = json.dumps(grammars, ensure_ascii=False, separators=(",", ":"))
    if len(compact.encode()) > MAX_GRAMMAR_BYTES:
        raise InvalidRequestError(field, f"may have {MAX_GRAMMAR_BYTES} bytes in all")
    source = {"grammars": grammars, "given": markup.given, "markers": lark.tokens}
    return GrammarSource(field, json.dumps(source, ensure_ascii=False))


def _grammars(form: StructuredOutput | None, markup: ReplyMarkup, lark: LarkBuilder) -> list[Json]:
    """The first refers to the others."""
    if form is not None and not markup.markers:
        return [form.grammar]
    tool_format = markup.tool_format
    header = lark.markup(tool_format.text_header if tool_format else "")
    answers = [] if form is None else [f"{header} {lark.refer_to(form.grammar)}"]
    if tool_format is not None and markup.tools:
        each = (tool_format.call_grammar(lark, t.name, _schema(t, markup)) for t in markup.tools)
        lark.rules.append(f"call: {' | '.join(each)}")
        calls = tool_format.grammar_after_opener(lark, markup.several_calls)
        with_text = form is None and not markup.must_call
        answers.append(tool_format.answer_grammar(lark, calls, with_text))
    start = f"start: {_thinking(markup, lark)} ({' | '.join(answers)})"
    return [{"lark": "\n".join([start, *lark.rules])}, *lark.inner_grammars]


def _thinking(markup: ReplyMarkup, lark: LarkBuilder) -> str:
    if markup.thinking == "never":
        return ""
    thinking = markup.thinking_format
    thought = rf'{lark.text_through(thinking.end)} "\n"? "\n"?'
    if markup.thinking == "begun":
        return thought
    lead = f"({lark.markup(thinking.lead)})? " if thinking.lead else ""
    return f"({lead}{lark.markup(thinking.start)} {thought})?"


def _schema(tool: Tool, markup: ReplyMarkup) -> Json:
    schema = tool.enforced_parameters if tool.strict or markup.must_call else {}
    return schema | {"type": "object"}
