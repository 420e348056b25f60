"""The router's grammars, walked with llguidance as a worker would."""

import asyncio
import json
import random
from dataclasses import replace

import jsonschema
import pytest

from splitserve.common.base.errors import InvalidRequestError, RequestError
from splitserve.common.sampling.grammar import Grammar, Vocabulary
from splitserve.common.sampling.params import Limits
from splitserve.router.core.conversation import Conversation, NamedTool, Tool
from splitserve.router.core.events import CallArguments, CallStart
from splitserve.router.core.request import Request
from splitserve.router.core.structured_output import StructuredOutput
from splitserve.router.grammar import checker
from splitserve.router.grammar.assembly import GrammarSource, assemble_grammar
from splitserve.router.grammar.compiler import GrammarError, compile_grammar
from splitserve.router.pipeline.preparation import prepare
from splitserve.router.text.markup import ReplyMarkup
from splitserve.router.text.reply_parser import ReplyParser
from tests.support.scripted import FAMILIES, family_model

EOS = 2
HELLO = [{"role": "user", "content": "hello"}]
UNIT = {
    "properties": {"unit": {"$ref": "#/$defs/unit"}},
    "required": ["unit"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["C", "F"]}},
}
TOOLS = [Tool("get", parameters=UNIT, strict=True), Tool("get_all", strict=True)]
CALLS = {
    "hermes": '<tool_call>\n{"name": "get", "arguments": {"unit": "C"}}\n</tool_call>',
    "llama3": '{"name": "get", "parameters": {"unit": "C"}}',
    "mistral": '[TOOL_CALLS] [{"name": "get", "arguments": {"unit": "C"}}]',
    "mistral with args": '[TOOL_CALLS]get[ARGS]{"unit": "C"}',
}
CALLS["hermes in plain text"] = CALLS["hermes"]


class Family:
    def __init__(self, tiny, folder, name):
        self.name, self.model = name, family_model(tiny, folder, name)
        self._vocabulary = Vocabulary(folder, self.model.tokenizer.size)

    def prepare(self, form=None, **chat):
        request = Request(None, Conversation(HELLO, **chat), structured_output=form)
        return prepare(request, self.model, Limits(400, 4000, 4000))

    def matcher(self, prepared):
        definition = compile_grammar(**json.loads(prepared.grammar.source))
        return Grammar(self._vocabulary, definition, (EOS,), "").matcher()

    def continued(self, form, markup):
        return replace(self.prepare(), grammar=assemble_grammar(form, markup, self.model.tokenizer))

    def accepted(self, prepared, *texts):
        matcher, encode = self.matcher(prepared), self.model.tokenizer.encode
        assert not matcher.is_error(), matcher.get_error()
        tries = [(matcher.deep_copy(), encode(text, False)) for text in texts]
        return [m.consume_tokens(tokens) and m.is_accepting() for m, tokens in tries]


@pytest.fixture(scope="module")
def families(tiny, tmp_path_factory):
    return {name: Family(tiny, tmp_path_factory.mktemp("family") / "m", name) for name in FAMILIES}


@pytest.fixture(params=FAMILIES)
def family(families, request):
    return families[request.param]


def test_the_format_follows_the_template(families):
    formats = [type(family.model.tool_format).__name__ for family in families.values()]
    assert formats == ["Hermes", "Hermes", "Llama3", "Mistral", "MistralWithArgs"]


@pytest.mark.parametrize("choice", ["required", NamedTool("get")])
def test_whatever_a_forced_grammar_allows_is_parsed_as_valid_calls(family, choice):
    closed = {"opening": "<think></think>\n\n"}
    prepared = family.prepare(tools=TOOLS, tool_choice=choice, template_kwargs=closed)
    start, chance, counts = family.matcher(prepared), random.Random(0), set()
    for _ in range(30):
        matcher, parser = start.deep_copy(), ReplyParser(prepared.markup)
        while True:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            if (token := chance.choice(allowed)) >= family.model.tokenizer.size:
                break
            assert matcher.consume_token(token)
            parser.push(family.model.tokenizer.token_bytes(token).decode())
        parser.push("", final=True)
        events = parser.take()
        assert parser.has_called
        counts.add(len(events) // 3)
        for call, arguments in zip(events[::3], events[1::3], strict=True):
            assert (type(call), type(arguments)) == (CallStart, CallArguments)
            assert choice == "required" or call.name == "get"
            schema = UNIT if call.name == "get" else {"const": {}}
            jsonschema.validate(json.loads(arguments.text), schema)
    assert min(counts) == 1
    assert (max(counts) > 1) == (choice == "required")


def test_a_strict_tool_leaves_text_free_and_holds_calls_to_its_schema(family):
    call = CALLS[family.name]
    texts = ["No need.", call, f"<think>a</think>\n\n{call}", call.replace('"C"', '"K"')]
    assert family.accepted(family.prepare(tools=TOOLS), *texts) == [True, True, True, False]


def test_a_form_applies_to_the_answer_and_not_to_thinking_or_calls(family):
    form, thought = StructuredOutput.of("f", "regex", r"\d/"), "so {x}\n</think>\n\n1/"
    texts = ["1/", f"<think>{thought}", thought, CALLS[family.name], "12"]
    prepared = family.prepare(form, tools=[Tool("get")])
    assert family.accepted(prepared, *texts) == [True, True, False, True, False]
    begun = family.prepare(form, template_kwargs={"opening": "<think>\n"})
    assert family.accepted(begun, thought, "1/") == [True, False]


@pytest.mark.parametrize(
    ("form", "good", "bad"),
    [
        (StructuredOutput.of("f", "json_object", True), '{"a": [1,2], "b":{}}', '{"a":  1}'),
        (
            StructuredOutput.of("f", "json", {"x-guidance": {"whitespace_flexible": True}}),
            "[1]",
            "[\n1]",
        ),
        (StructuredOutput.of("f", "json", json.dumps(UNIT)), '{"unit": "F"}', "{}"),
        (StructuredOutput.of("f", "choice", ['é"\\\n\x7f🙂', "", "b"]), 'é"\\\n\x7f🙂', "bb"),
        (StructuredOutput.of("f", "regex", "a\nb|/"), "a\nb", "a"),
        (StructuredOutput.of("f", "grammar", 'root ::= "a" [0-9]+'), "a12", "a"),
        (StructuredOutput.of("f", "grammar", 'start: "(" start ")" | "x"'), "((x))", "((x)"),
    ],
)
def test_each_kind_of_form(families, form, good, bad):
    family = families["hermes"]
    assert family.accepted(family.prepare(form), good, bad) == [True, False]


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth > 1 else {"type": "null"}


def test_the_deepest_schema_allowed_compiles(families):
    prepared = families["hermes"].prepare(StructuredOutput.of("f", "json", nested(64)))
    assert families["hermes"].accepted(prepared, "[[]]") == [True]
    assert define(prepared.grammar)
    with pytest.raises(InvalidRequestError, match="64 levels"):
        StructuredOutput.of("f", "json", nested(65))


def test_a_replys_schema_may_have_a_mebibyte(families):
    form = StructuredOutput.of("f", "json", {"const": 1, "description": "a" * (2**20 - 1000)})
    assert families["hermes"].accepted(families["hermes"].prepare(form), "1") == [True]
    with pytest.raises(InvalidRequestError, match="1048576 bytes"):
        StructuredOutput.of("f", "json", {"description": "a" * 2**20})


def define(source):
    return asyncio.run(checker.GrammarChecker().compile(source))


CHAIN = "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(9000)) + 'r9000: "b"'


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (StructuredOutput.of("mine", "regex", "("), "unclosed group"),
        (
            StructuredOutput.of("mine", "json", {"type": "array", "uniqueItems": True}),
            "uniqueItems",
        ),
        (StructuredOutput.of("mine", "grammar", "root ::= ("), "neither Lark nor GBNF"),
        (
            StructuredOutput.of("mine", "json", {"minimum": 2, "maximum": 1, "type": "number"}),
            "minimum",
        ),
        (
            StructuredOutput.of("mine", "grammar", 'start: /[ab]/ "c" | "d" /[a&&b]/'),
            "fails after 'd'",
        ),
        (StructuredOutput.of("mine", "grammar", CHAIN), "too deep"),
        (StructuredOutput.of("mine", "regex", "a?" * 60_000), "to compile"),
    ],
    ids=[
        "regex",
        "schema",
        "syntax",
        "unsatisfiable",
        "dead end",
        "overflows the stack",
        "takes minutes",
    ],
)
def test_a_bad_grammar_is_refused_by_name(families, monkeypatch, form, cause):
    monkeypatch.setattr(checker, "CPU_SECONDS", 1)
    with pytest.raises(InvalidRequestError, match=cause) as raised:
        define(families["hermes"].prepare(form).grammar)
    assert raised.value.field == "mine"


def test_a_fault_of_ours_is_not_blamed_on_the_grammar():
    broken = {"grammars": [{"lark": "start: ("}], "given": "", "markers": {}}
    with pytest.raises(RequestError, match="a grammar that we wrote") as raised:
        define(GrammarSource("mine", json.dumps(broken)))
    assert not isinstance(raised.value, InvalidRequestError)


def test_a_tools_parameters_are_rewritten_and_refused_as_any_schema_is(families):
    family, call = families["llama3"], '{{"name": "f", "parameters": {{"{}": 1}}}}'.format
    tool = Tool("f", parameters={"propertyNames": {"maxLength": 1}})
    prepared = family.prepare(tools=[tool], tool_choice="required")
    assert family.accepted(prepared, call("a"), call("ab")) == [True, False]
    tool = Tool("f", parameters={"additionalProperties": {"uniqueItems": True}})
    with pytest.raises(GrammarError, match="parameters of f, uniqueItems"):
        family.matcher(family.prepare(tools=[tool], tool_choice="required"))


OK = StructuredOutput.of("f", "json", {"type": "object", "properties": {"ok": {"type": "boolean"}}})


@pytest.mark.parametrize(
    ("thinking", "given", "good", "bad"),
    [
        ("never", '{"ok":', " true}", '{"ok":true}'),
        ("never", '\n{\n  "ok" : true ,\n  "a  b": [ 1,\t', "2]}", "]}"),
        ("never", '{"ok": true }\n', "", "}"),
        ("begun", "Six times seven is", ' 42</think>\n\n{"ok":true}', '{"ok":true}'),
        ("begun", "so</thi", 'nk>{"ok":true}', "nk>yes</think>{}"),
        ("optional", '<think>"</think>\n\n{\n "a": "</think>', '"}', "</think>{}"),
    ],
)
def test_a_grammar_starts_where_the_given_text_ends(families, thinking, given, good, bad):
    for family in (families["hermes"], families["hermes in plain text"]):
        prepared = family.continued(OK, ReplyMarkup(thinking, given=given))
        assert family.accepted(prepared, good, bad) == [True, False]


def test_a_forced_call_goes_on_from_its_given_half(family):
    given, rest = CALLS[family.name].split('"C')
    markup = ReplyMarkup(
        "never", family.model.tool_format, tuple(TOOLS), must_call=True, given=given
    )
    prepared = family.continued(None, markup)
    assert family.accepted(prepared, f'"F{rest}', f'"K{rest}') == [True, False]


@pytest.mark.parametrize("given", ["Sure", '{"ok": 1', '{"ok": tr ue', '{"a\nb', '{"a": 1 ', "{}{"])
def test_text_that_cannot_begin_the_form_is_refused(families, given):
    with pytest.raises(GrammarError, match="not the beginning"):
        families["hermes"].matcher(families["hermes"].continued(OK, ReplyMarkup(given=given)))
