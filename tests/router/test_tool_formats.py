"""What a template writes is what its model writes. CHAT_TEMPLATES names a folder of others."""

import json
import random
from dataclasses import replace

import jsonschema
import pytest

from splitserve.common.sampling.grammar import Grammar, Vocabulary
from splitserve.common.sampling.params import Limits
from splitserve.common.sampling.thinking_budget import ThinkingProgress
from splitserve.router.core.conversation import AllowedTools, Conversation, Tool, custom_arguments
from splitserve.router.core.request import Request
from splitserve.router.core.structured_output import StructuredOutput
from splitserve.router.grammar.compiler import compile_grammar
from splitserve.router.pipeline.preparation import prepare
from splitserve.router.text.tool_formats import TOOL_FORMATS
from tests.support.asgi import post
from tests.support.replies import parse
from tests.support.scripted import ScriptedBackend, only_choice, parts_of
from tests.support.tool_formats import FORMAT_TEMPLATES, TEMPLATES, model_with

pytestmark = pytest.mark.anyio

EOS = 2
QUESTION = {"role": "user", "content": "Where to?"}
STOP = {"properties": {"at": {"type": "string"}, "ok": {"type": "boolean"}}, "required": ["at"]}
SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "zip": {"type": "string", "pattern": "^[0-9]{5}$"},
        "days": {"type": "integer", "minimum": 1, "maximum": 30},
        "cost": {"type": "number"},
        "fast": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string", "maxLength": 9}, {"type": "null"}]},
        "unit": {"enum": ["C", "true", 3]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
    },
    "required": ["days"],
    "additionalProperties": False,
    "$defs": {"stop": STOP | {"type": "object", "additionalProperties": False}},
}
TOOLS = [Tool("go", "Goes.", SCHEMA, strict=True), Tool("go.home", "Rests.", strict=True)]
EVERY_TYPE = {
    "text": " <b a=\"1\">\\ 'é'\n\t{x} </ 🙂\n",
    "zip": "01234",
    "days": 7,
    "cost": -1.5e-07,
    "fast": True,
    "note": None,
    "unit": "true",
    "stops": [{"at": "1", "ok": False}, {"at": "]"}],
}
CALLS = [
    [("go", EVERY_TYPE)],
    [("go.home", {})],
    [("go", {"text": "", "days": 1, "note": "None yet", "unit": 3}), ("go.home", {})],
]
ALSO_BY_DEFAULT = [("deepseek_v32", "added"), ("gemma4", "text"), ("llama3", "text")]


class Case:
    def __init__(self, tiny, folder, source, markers="special"):
        self.model = model_with(tiny, folder, source, markers)
        self._vocabulary = Vocabulary(folder, self.model.tokenizer.size)
        self._render = self.model.chat_template.render

    def prepare(self, form=None, tools=TOOLS, **chat):
        chat = Conversation([QUESTION], tools, reasoning_effort="on", **chat)
        request = Request(None, chat, structured_output=form)
        return prepare(request, self.model, Limits(2000, 40000, 40000))

    def reply(self, calls=(), thought="", text=""):
        """What the template puts after the prompt, and the thinking that is in that."""
        prompt, end = self.prepare().prompts[0].text, self._turn(content="ANSWER")
        thought = thought if self.model.thinks else ""
        functions = [{"function": {"name": name, "arguments": given}} for name, given in calls]
        whole = self._turn(content=text, tool_calls=functions, reasoning_content=thought)
        form, thinking = self.model.tool_format, self.model.thinking_format
        if whole.startswith(prompt):
            turn = whole.removeprefix(prompt)
        else:  # it has rewritten the thinking that the prompt opened
            turn = whole.partition(QUESTION["content"])[2]
            turn = thinking.end + turn[turn.index(form.opener if calls else text) :]
        for stop in (end.rpartition("ANSWER")[2].strip(), *form.stop_tokens):
            turn = turn.partition(stop)[0] if stop else turn
        return turn, thought if thought in turn else ""

    def writes(self, calls):
        """Some templates have one call in a message."""
        return calls[-1][0] in self.reply(calls)[0].partition(calls[0][0])[2] or len(calls) == 1

    def _turn(self, **message):
        messages = [QUESTION, {"role": "assistant", **message}]
        chat = Conversation(messages, TOOLS, add_generation_prompt=False, reasoning_effort="on")
        return self._render(chat)

    def matcher(self, prepared):
        definition = compile_grammar(**json.loads(prepared.grammar.source))
        matcher = Grammar(self._vocabulary, definition, (EOS,), "").matcher()
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def accepts(self, start, text):
        matcher = start.deep_copy()
        for token in self.model.tokenizer.encode(text, False):
            if not (matcher.compute_logit_bias()[token] and matcher.consume_token(token)):
                return False
        return matcher.is_accepting()


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((name, markers), marks=[pytest.mark.slow] * is_slow, id=f"{name}-{markers}")
        for name in FORMAT_TEMPLATES
        for markers in ("special", "added", "text")
        for is_slow in [markers != "special" and (name, markers) not in ALSO_BY_DEFAULT]
        if (name, markers) != ("mistral", "text")  # only its tokenizer tells its variant
    ],
)
def case(tiny, tmp_path_factory, request):
    name, markers = request.param
    case = Case(tiny, tmp_path_factory.mktemp("format") / "m", FORMAT_TEMPLATES[name], markers)
    if name in TEMPLATES:
        assert isinstance(case.model.tool_format, type(TOOL_FORMATS[name]))
        assert case.model.tool_format.signature == TOOL_FORMATS[name].signature
    elif case.model.tool_format is None:
        assert not case.model.chat_template.sample_call
        pytest.skip("the template knows no tools")
    return case


def test_every_format_has_a_template():
    assert TEMPLATES.keys() == TOOL_FORMATS.keys()


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("stride", [47, pytest.param(1, marks=pytest.mark.slow)])
def test_rendered_calls_parse_back_at_every_split(case, stride):
    markup = case.prepare().markup
    for calls in filter(case.writes, CALLS):
        text, thought = case.reply(calls, "So <b>.")
        whole = parse(markup, text)
        assert (whole.thinking, whole.text, loaded(whole.calls)) == (thought, "", calls), text
        assert whole.has_called
        assert parse(markup, text, range(len(text))) == whole
        for cut in range(0, len(text), stride):
            assert parse(markup, text, [cut]) == whole


def test_a_key_may_have_spaces(case):
    calls = [("go", {"first stop": {"its name": "Rome"}})]
    assert loaded(parse(case.prepare().markup, case.reply(calls)[0]).calls) == calls


async def test_a_client_gets_the_calls_the_thinking_and_the_answer(case):
    asked = {"messages": [QUESTION], "reasoning": {"enabled": True}}
    tools = [tool.for_template() for tool in TOOLS]
    text, thought = case.reply(CALLS[0], "So <b>.")
    choice = await only_choice(case.model, text, tools=tools, **asked)
    thinking, content, calls = parts_of(choice)
    assert (thinking, content, loaded(calls)) == (thought, "", CALLS[0])
    assert choice["finish_reason"] == "tool_calls"
    text, thought = case.reply(thought="So <b>.", text="To <Rome>.")
    for listed in (tools, None):
        choice = await only_choice(case.model, text, tools=listed, **asked)
        assert parts_of(choice) == (thought, "To <Rome>.", [])


def test_arguments_arrive_as_they_are_written(case):
    words = "all work and no play " * 3
    for name, value in {"text": words, "note": words, "stops": [{"at": words}]}.items():
        text, _ = case.reply([("go", {name: value})])
        so_far = parse(case.prepare().markup, text[: text.rindex("play")], is_whole=False)
        assert so_far.calls[0][1].endswith(words[: words.rindex("play")])


@pytest.mark.parametrize("stride", [11, pytest.param(1, marks=pytest.mark.slow)])
def test_a_call_that_is_cut_short_is_neither_lost_nor_complete(case, stride):
    markup, (text, _) = case.prepare().markup, case.reply(CALLS[0])
    [(_, arguments)] = parse(markup, text).calls
    outcomes = set()
    for cut in range(text.index("go") + 2, len(text), stride):
        reply = parse(markup, text[:cut])
        outcomes.add((len(reply.calls), reply.has_called))
        if not reply.calls:
            assert "go" in reply.text
        elif reply.has_called:
            assert reply.calls == [("go", arguments)]
        else:
            assert reply.calls[0][1].startswith("{")
            with pytest.raises(json.JSONDecodeError):
                json.loads(reply.calls[0][1])
            for piece in ("01234", "🙂"):
                assert piece not in text[:cut] or piece in reply.calls[0][1] + reply.text
    assert outcomes >= {(0, False), (1, False)}


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_grammar_accepts_what_the_template_renders_and_the_schema_allows(case, choice):
    start = case.matcher(case.prepare(tool_choice=choice))
    for calls in filter(case.writes, CALLS):
        assert case.accepts(start, text := case.reply(calls, "So <b>.")[0]), text
    for wrong in ({}, {"days": 31}, {"zip": "123", "days": 1}, {"days": 1, "stops": [{}]}):
        assert not case.accepts(start, text := case.reply([("go", wrong)], "So.")[0]), text
    answer, _ = case.reply(thought="So.", text="No need.")
    assert case.accepts(start, answer) == (choice == "auto")


def test_no_text_before_a_call_frees_it_from_its_schema(case):
    start, opener = case.matcher(case.prepare()), case.model.tool_format.opener
    before, _ = case.reply(thought="So.", text="Well. ")
    call = case.reply([("go", {"days": 31})])[0].rpartition(opener)[2]
    for text in before + opener + call, opener + call:
        assert not (case.accepts(start, text) and parse(case.prepare().markup, text).calls), text


def test_a_tool_that_is_not_strict_takes_any_arguments_beside_one_that_is(case):
    start = case.matcher(case.prepare(tools=[replace(TOOLS[0], strict=False), TOOLS[1]]))
    for arguments in (EVERY_TYPE, {"days": "[soon", "other": {"a": [1]}}):
        assert case.accepts(start, text := case.reply([("go", arguments)], "So.")[0]), text


def test_a_form_binds_the_answer_and_not_the_markup_around_it(case):
    start = case.matcher(case.prepare(StructuredOutput.of("f", "regex", "[0-9]+"), tools=[]))
    replies = [case.reply(thought="So.", text=text)[0] for text in ("4242", "many")]
    assert [case.accepts(start, reply) for reply in replies] == [True, False]


@pytest.mark.parametrize("walks", [3, pytest.param(30, marks=pytest.mark.slow)])
def test_whatever_the_grammar_allows_is_parsed_as_valid_calls(case, walks):
    prepared, tokenizer = case.prepare(tool_choice="required"), case.model.tokenizer
    start, chance = case.matcher(prepared), random.Random(0)
    # Which lead out of free text, or look like another type.
    likely = {*tokenizer.added_ids.values(), *tokenizer.encode("<>/\"'\n1[{", False)}
    closers = ["\n</parameter>", "</parameter>", "</｜DSML｜parameter>", "</arg_value>"]
    closers += ['<|"|>', "true"]
    closers = [
        tokenizer.encode(text, False) for text in [*closers, prepared.markup.thinking_format.end]
    ]
    for _ in range(walks):
        matcher, tokens = start.deep_copy(), []
        while not (matcher.is_accepting() and chance.random() < 0.6):
            bias = matcher.compute_logit_bias()
            assert not matcher.is_error(), (tokenizer.decode(tokens), matcher.get_error())
            if not (allowed := [token for token in range(tokenizer.size) if bias[token]]):
                break
            step = chance.choice(closers)
            if len(allowed) < 50 or matcher.validate_tokens(step) < len(step):
                favoured = [token for token in allowed if token in likely and len(allowed) > 50]
                step = [chance.choice(chance.choice([allowed, favoured or allowed]))]
            assert matcher.consume_tokens(step)
            tokens += step
        reply = parse(prepared.markup, text := tokenizer.decode(tokens))
        assert (reply.has_called, reply.text) == (True, ""), text
        for name, arguments in loaded(reply.calls):
            jsonschema.validate(arguments, SCHEMA if name == "go" else {"const": {}})


NOTES = 'start: ("- " /.+/ "\\n")+ sum\nsum: "1" | "(" sum ")"'
NOTE = "- a \"b\" \\ <c> 'é'\n- 🙂\t\n((1))"


async def test_a_custom_tool_is_held_to_its_grammar_and_its_client_gets_the_text(case):
    def call(text):
        return case.reply([("note", custom_arguments(text))])[0]

    for syntax, definition in [("lark", NOTES), ("regex", r"(- .+\n)+\(\(1\)\)")]:
        start = case.matcher(case.prepare(tools=[Tool.custom("note", "", syntax, definition)]))
        assert case.accepts(start, call(NOTE))
        assert not case.accepts(start, call(NOTE[:-1]))
    tools = [{"type": "custom", "custom": {"name": "note"}}]
    asked = {"messages": [QUESTION], "reasoning": {"enabled": True}, "tools": tools}
    message = (await only_choice(case.model, call(NOTE), **asked))["message"]
    assert message["tool_calls"] == [{"type": "custom", "custom": {"name": "note", "input": NOTE}}]
    prompts = []
    for past in (
        message["tool_calls"],
        [{"function": {"name": "note", "arguments": {"input": NOTE}}}],
    ):
        asked["messages"] = [QUESTION, message | {"tool_calls": past}]
        prompts.append(
            (await post(ScriptedBackend(case.model), "/tokenize", **asked)).json()["tokens"]
        )
    assert prompts[0] == prompts[1]


def test_a_tool_that_is_not_allowed_stays_in_the_prompt_and_cannot_be_called(case):
    tools = [replace(tool, strict=False) for tool in TOOLS]
    prepared = case.prepare(tools=tools, tool_choice=AllowedTools(frozenset(["go.home"])))
    assert prepared.prompts[0].tokens == case.prepare(tools=tools).prompts[0].tokens
    start = case.matcher(prepared)
    replies = [case.reply(CALLS[1]), case.reply(text="Home."), case.reply(CALLS[0])]
    assert [case.accepts(start, text) for text, _ in replies] == [True, True, False]


def test_a_budget_closes_the_thinking_as_the_parser_and_the_grammar_expect(case):
    text, thought = case.reply(CALLS[1], "So <b>.")
    if not thought:
        pytest.skip("the template shows no thinking")
    prepared, tokenizer = case.prepare(thinking_budget=30), case.model.tokenizer
    start = ThinkingProgress.start(prepared.prompts[0].params.thinking_budget)
    assert start.after(tokenizer.encode(text, False)).phase == "over"
    before, _, after = text.partition(thought)
    tokens = []
    for token in tokenizer.encode(before + "hm" * 99, False):
        if start.after(tokens).forced_token is None:
            tokens.append(token)
    while (forced := start.after(tokens).forced_token) is not None:
        tokens.append(forced)
    whole = tokenizer.decode(tokens) + after.partition(case.model.thinking_format.end)[2]
    reply = parse(prepared.markup, whole)
    assert (25 < len(reply.thinking) <= 30, loaded(reply.calls)) == (True, CALLS[1])
    assert case.accepts(case.matcher(prepared), whole)
