import itertools
import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.router.core.conversation import Tool
from splitserve.router.core.events import CallArguments, Text
from splitserve.router.text.cursor import Cursor
from splitserve.router.text.markup import ReplyMarkup
from splitserve.router.text.reply_parser import ReplyParser
from splitserve.router.text.tool_formats import TOOL_FORMATS
from splitserve.router.text.tool_formats.mistral import MistralWithArgs
from tests.support import replies

TOOLS = (Tool("get"), Tool("get_all"))
HERMES, LLAMA3, MISTRAL = map(TOOL_FORMATS.get, ("hermes", "llama3", "mistral"))
MISTRAL_WITH_ARGS = MistralWithArgs()
QWEN, DSML, GEMMA, LFM, HARMONY = map(
    TOOL_FORMATS.get, ("qwen3_coder", "deepseek_v32", "gemma4", "lfm2", "harmony")
)
JSON_FORMATS = [HERMES, LLAMA3, MISTRAL, MISTRAL_WITH_ARGS]
FORMATS = [*TOOL_FORMATS.values(), MISTRAL_WITH_ARGS]
FRAGMENTS = [
    "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]",
    "<think>", "</think>", '{"name": "get", "arguments": ', '{"name": "get", "parameters": ',
    '{"name": "get", "arguments": {}}', '{"a": "}"}', "get", "é", *'{}[]<",;\\ \n',
]  # fmt: skip
SOUP = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)
SAMPLE = [("get", '{"a": "x\\n", "b": [1, {"c": null}], "d": true}'), ("get_all", "{}")]
ARGUMENTS = st.dictionaries(
    st.text(max_size=3), SOUP | st.integers() | st.lists(st.just({}), max_size=2), max_size=3
).map(json.dumps)
CALLS = st.lists(st.tuples(st.sampled_from(["get", "get_all"]), ARGUMENTS), min_size=1, max_size=3)
CUTS = st.lists(st.integers(0, 200))
MARKUPS = st.builds(
    ReplyMarkup,
    st.sampled_from(["never", "optional", "begun"]),
    st.sampled_from([None, *FORMATS]),
    st.just(TOOLS),
    st.booleans(),
    st.booleans(),
)


@st.composite
def damaged_calls(draw):
    """A format, and its calls with some stretches replaced."""
    text = (form := draw(st.sampled_from(FORMATS))).write(SAMPLE)
    for _ in range(draw(st.integers(0, 3))):
        at, other = (draw(st.integers(0, len(text))) for _ in range(2))
        new = draw(st.sampled_from(["", text[other : other + 20], *FRAGMENTS]))
        text = text[:at] + new + text[at + draw(st.sampled_from([0, 1, 9, 999])) :]
    return form, text


def parse(markup, text, cuts=()):
    """The thinking, the text, and each call's name and arguments."""
    return replies.parse(markup, text, cuts)[:3]


def write(form, calls):
    """With the opener, which a format may leave out."""
    return form.opener + form.write(calls).removeprefix(form.opener)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, "\n".join(['<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'] * 2)),
        (LLAMA3, '{"name": "f", "parameters": {}}; {"name": "f", "parameters": {}}'),
        (MISTRAL, '[TOOL_CALLS][{"name": "f", "arguments": {}}, {"name": "f", "arguments": {}}]'),
        (MISTRAL_WITH_ARGS, "[TOOL_CALLS]f[ARGS]{}[TOOL_CALLS]f[ARGS]{}"),
    ],
)
def test_each_format_writes_as_its_models_do(form, text):
    assert form.write([("f", "{}")] * 2) == text


@settings(max_examples=500)
@given(markup=MARKUPS, text=SOUP, cuts=CUTS)
def test_any_split_of_any_text_gives_the_same_result(markup, text, cuts):
    whole = parse(markup, text)
    assert parse(markup, text, cuts) == whole
    assert parse(markup, text, range(len(text))) == whole


@settings(max_examples=300)
@given(damaged=damaged_calls(), cuts=CUTS)
def test_damaged_calls_are_complete_only_if_valid_and_otherwise_stay_text(damaged, cuts):
    markup, text = ReplyMarkup("never", damaged[0], TOOLS), damaged[1]
    _, content, calls = whole = parse(markup, text)  # which checks each call's end
    assert calls or content == text or damaged[0] is HARMONY
    assert parse(markup, text, cuts) == parse(markup, text, range(len(text))) == whole


@pytest.mark.parametrize("form", FORMATS)
def test_each_format_reads_what_it_writes(form):
    _, content, calls = parse(ReplyMarkup("never", form, TOOLS), form.write(SAMPLE))
    assert [(name, json.dumps(json.loads(text))) for name, text in calls] == SAMPLE
    assert not content


@given(form=st.sampled_from(JSON_FORMATS), calls=CALLS, forced=st.booleans(), cuts=CUTS)
def test_written_calls_are_read_back(form, calls, forced, cuts):
    before = "" if forced else "Let me look.\n"
    text = f"<think>\nHm <b>.\n</think>\n\n{before}{write(form, calls)}"
    markup = ReplyMarkup("optional", form, TOOLS, must_call=forced)
    assert parse(markup, text, cuts) == ("Hm <b>.", before.strip(), calls)


@pytest.mark.parametrize(
    ("form", "text", "content", "arguments"),
    [
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "get"}', "", '{"a": 1}'),
        (HERMES, '<tool_call>{"name": "get"}</tool_call>\nDone.', "Done.", "{}"),
        (HERMES, '<tool_call>{ <tool_call>{"name": "get"}', "<tool_call>{", "{}"),
        (LLAMA3, ' {"type": "function", "name": "get", "parameters": {}}', "", "{}"),
        (MISTRAL, '[TOOL_CALLS] [{"name": "get", "arguments": {}, "id": "abcdefghi"}]', "", "{}"),
        (MISTRAL_WITH_ARGS, "[TOOL_CALLS]get[CALL_ID]abcdefghi[ARGS]{}", "", "{}"),
        (QWEN, "So.\n<function=get><parameter=a>1</parameter></function>", "So.", '{"a": 1}'),
        (
            LFM,
            r"<|tool_call_start|>[get(a='\'\x41\d\U0001f642')]<|tool_call_end|>",
            "",
            '{"a":"\'A\\\\d\\ud83d\\ude42"}',
        ),
        (GEMMA, '<|tool_call>call:get{"a b": "c"}<tool_call|>', "", '{"a b": "c"}'),
        (HARMONY, "<|channel|>analysis to=functions.get code<|message|>{}", "", "{}"),
        (
            HARMONY,
            "<|channel|>commentary<|message|>I look.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.get <|constrain|>json<|message|>{}",
            "I look.",
            "{}",
        ),
    ],
)
def test_the_variations_that_models_write(form, text, content, arguments):
    assert parse(ReplyMarkup("never", form, TOOLS), text) == ("", content, [("get", arguments)])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "get", "arguments": [1]}</tool_call>'),
        (HERMES, '<tool_call>{"name": "get", "other}'),
        (QWEN, "<tool_call>\n<function=unknown>\n</function>\n</tool_call>"),
        (TOOL_FORMATS["glm47"], "<tool_call>get is the one to use."),
        (HARMONY, "<|channel|>commentary to=browser.open<|message|>{}"),
        (HERMES, '<tool_call>{"name": "\\ud800", "arguments": {}}'),
        (LLAMA3, '{"name": "get"}'),
        (LLAMA3, 'Write {"name": "get", "parameters": {}} to call it.'),
        (LLAMA3, "<|python_tag|>print(1)"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else type(value).__name__,
)
def test_near_misses_stay_text(form, text):
    assert parse(ReplyMarkup("never", form, TOOLS), text) == ("", text, [])


@pytest.mark.parametrize(
    ("form", "text", "arguments", "content"),
    [
        (HERMES, '<tool_call>{"name": "get", "arguments": {"a": 1,}}', '{"a": 1,', "}}"),
        (HERMES, '<tool_call>{"name": "get", "arguments": {"a": True}}', '{"a": ', "True}}"),
        (HERMES, '<tool_call>{"name": "get", "arguments": {"a": "\\d"}}', '{"a": "', '\\d"}}'),
        (LFM, "<|tool_call_start|>[get(1)]", '{"1"', ")]"),
        (LFM, "<|tool_call_start|>[get(a=" + "[" * 70, '{"a":' + "[" * 63, "[" * 7),
        (QWEN, "<tool_call><function=get><parameter=a>1</parameter>", '{"a": 1', ""),
    ],
    ids=["comma", "constant", "escape", "no keyword", "too deep", "no end"],
)
def test_a_call_that_goes_wrong_is_left_open_and_the_rest_is_text(form, text, arguments, content):
    reply = replies.parse(ReplyMarkup("never", form, TOOLS), text)
    assert reply == ("", content, [("get", arguments)], False)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, "a</parameter> b", "a</parameter> b"),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": "boolean"}, "False", False),
        ({"type": "string", "nullable": True}, "null", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "[1]", "[1]"),
        ({"anyOf": [{"$ref": "#/$defs/code"}, {"type": "array"}]}, "[1]", [1]),
        ({"anyOf": [{"$ref": "#/$defs/code"}, {"type": "array"}]}, "[1] and", "[1] and"),
        ({"type": "object"}, "{'a': None}", {"a": None}),
        ({"$ref": "#/properties/a"}, "12", 12),
        (True, '"a"', '"a"'),
    ],
)
def test_a_tagged_value_gets_the_type_that_its_schema_allows(schema, written, value):
    parameters = {"properties": {"a": schema}, "$defs": {"code": {"type": "string"}}}
    markup = ReplyMarkup("never", QWEN, (Tool("get", parameters=parameters),))
    [(_, arguments)] = parse(markup, QWEN.write([("get", json.dumps({"a": written}))]))[2]
    assert json.dumps(json.loads(arguments)) == json.dumps({"a": value})


def test_a_tag_that_says_string_decides_where_the_schema_does_not():
    calls = [("get", '{"a": "1", "b": 1}')]
    assert parse(ReplyMarkup("never", DSML, TOOLS), DSML.write(calls))[2] == calls


@pytest.mark.parametrize(
    ("form", "start", "piece"),
    [
        (HERMES, "", '<tool_call>{"a": "'),
        (HERMES, '<tool_call>{"arguments": {"a": "', "held "),
        (QWEN, "", "< <tool_call><function="),
        (QWEN, "<tool_call><function=get><parameter=a>[", '"</parameter> '),
        (HARMONY, "", "<|channel|>a "),
    ],
)
def test_parsing_takes_a_number_of_steps_that_is_linear(monkeypatch, form, start, piece):
    def steps(repeats):
        counter, peek, text = itertools.count(), Cursor.peek, start + piece * repeats
        with monkeypatch.context() as patch:
            patch.setattr(Cursor, "peek", lambda cursor: (next(counter), peek(cursor))[1])
            parse(ReplyMarkup("never", form, TOOLS), text, range(0, len(text), 3))
        return next(counter)

    assert steps(400) < 4.5 * steps(100)


def test_text_and_arguments_are_passed_on_as_they_come():
    parser = ReplyParser(ReplyMarkup("never", HERMES, TOOLS))
    parser.push("So a <b <tool")
    assert parser.take() == [Text("So a <b")]
    parser = ReplyParser(ReplyMarkup("never", HERMES, TOOLS))
    parser.push('<tool_call>\n{"name": "get", "arguments": {"ci')
    start, arguments = parser.take()
    assert (start.name, arguments, parser.has_called) == ("get", CallArguments(0, '{"ci'), False)


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        ("begun", "Hm.</think>\n\nYes.", ("Hm.", "Yes.")),
        ("begun", "Cut </thi", ("Cut </thi", "")),
        ("optional", " Yes <think>a</think>", ("", " Yes <think>a</think>")),
        ("never", "<think>a</think>b", ("", "<think>a</think>b")),
    ],
)
def test_only_thinking_at_the_start_is_split_out(thinking, text, expected):
    assert parse(ReplyMarkup(thinking), text)[:2] == expected


@settings(max_examples=300)
@given(markup=MARKUPS, begun=SOUP, rest=SOUP, cut=st.integers(0, 12))
def test_a_continued_reply_gives_the_rest_of_the_text_and_every_call(markup, begun, rest, cut):
    begun, rest = begun + rest[:cut], rest[cut:]
    whole = parse(markup, begun + rest)
    reasoning, content, calls = parse(replace(markup, given=begun), rest, range(len(rest)))
    assert calls == whole[2]
    assert whole[0].endswith(reasoning)
    assert whole[1].endswith(content)
    assert len(reasoning + content) <= len(rest)
    assert len(whole[0] + whole[1]) - len(reasoning + content) <= len(begun)


@pytest.mark.parametrize("forced", [False, True])
@pytest.mark.parametrize("form", [*JSON_FORMATS, QWEN])
def test_a_reply_can_be_continued_from_any_of_its_characters(form, forced):
    thought, answer, calls = "Hm, so.", "" if forced else "I see.", [("get", '{"a": "}"}')] * 2
    text = f"<think>\n{thought}\n</think>\n\n{answer}{write(form, calls)}"
    for cut in range(len(text) + 1):
        markup = ReplyMarkup("optional", form, TOOLS, must_call=forced, given=text[:cut])
        new = [part[max(0, cut - text.index(part)) :] for part in (thought, answer)]
        assert parse(markup, text[cut:]) == (*new, calls)
