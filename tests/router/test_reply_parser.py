import itertools
import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.router.core.conversation import Tool
from splitserve.router.core.events import CallArguments, CallStart, Text, Thinking
from splitserve.router.text.markup import ReplyMarkup
from splitserve.router.text.reply_parser import ReplyParser
from splitserve.router.text.tool_formats import TOOL_FORMATS
from splitserve.router.text.tool_formats.mistral import MistralWithArgs

TOOLS = (Tool("get"), Tool("get_all"))
HERMES, LLAMA3, MISTRAL = map(TOOL_FORMATS.get, ("hermes", "llama3", "mistral"))
MISTRAL_WITH_ARGS = MistralWithArgs()
FORMATS = [*TOOL_FORMATS.values(), MISTRAL_WITH_ARGS]
FRAGMENTS = [
    "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]",
    "<think>", "</think>", '{"name": "get", "arguments": ', '{"name": "get", "parameters": ',
    '{"name": "get", "arguments": {}}', '{"a": "}"}', "get", "é", *'{}[]<",;\\ \n',
]  # fmt: skip
SOUP = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)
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


def parse(markup, text, cuts=()):
    """The thinking, the text, and each call's name and arguments."""
    parser, reasoning, content, calls = ReplyParser(markup), "", "", []
    for start, stop in itertools.pairwise([0, *sorted(cuts), None]):
        parser.push(text[start:stop], final=stop is None)
        for event in parser.take():
            match event:
                case Thinking(new):
                    assert not content
                    assert not calls
                    reasoning += new
                case Text(new):
                    assert new
                    content += new
                case CallStart(index, _, name):
                    assert index == len(calls)
                    calls.append((name, ""))
                case CallArguments(index, new):
                    assert index == len(calls) - 1
                    calls[-1] = (calls[-1][0], calls[-1][1] + new)
    return reasoning, content, calls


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
@given(form=st.sampled_from(FORMATS), text=SOUP, cuts=CUTS)
def test_what_is_not_a_well_formed_call_comes_back_as_text(form, text, cuts):
    _, content, calls = parse(ReplyMarkup("never", form, TOOLS), text, cuts)
    assert calls or content == text
    assert all(isinstance(json.loads(arguments), dict) for _, arguments in calls)


@given(form=st.sampled_from(FORMATS), calls=CALLS, forced=st.booleans(), cuts=CUTS)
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
    ],
)
def test_the_variations_that_models_write(form, text, content, arguments):
    assert parse(ReplyMarkup("never", form, TOOLS), text) == ("", content, [("get", arguments)])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "get", "arguments": [1]}</tool_call>'),
        (HERMES, '<tool_call>{"name": "get", "arguments": {"a": 1,}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "get", "arguments": {"a": "cut sho'),
        (HERMES, '<tool_call>{"name": "\\ud800", "arguments": {}}'),
        (HERMES, '<tool_call>{"name": "get", "arguments": {"a": ' + "[" * 5000 + "}}"),
        (LLAMA3, '{"name": "get"}'),
        (LLAMA3, 'Write {"name": "get", "parameters": {}} to call it.'),
        (LLAMA3, "<|python_tag|>print(1)"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else type(value).__name__,
)
def test_near_misses_stay_text(form, text):
    assert parse(ReplyMarkup("never", form, TOOLS), text) == ("", text, [])


def test_text_and_forced_arguments_are_passed_on_as_they_come():
    parser = ReplyParser(ReplyMarkup("never", HERMES, TOOLS))
    parser.push("So a <b <tool")
    assert parser.take() == [Text("So a <b")]
    parser = ReplyParser(ReplyMarkup("never", HERMES, TOOLS, must_call=True))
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
@pytest.mark.parametrize("form", FORMATS)
def test_a_reply_can_be_continued_from_any_of_its_characters(form, forced):
    thought, answer, calls = "Hm, so.", "" if forced else "I see.", [("get", '{"a": "}"}')] * 2
    text = f"<think>\n{thought}\n</think>\n\n{answer}{write(form, calls)}"
    for cut in range(len(text) + 1):
        markup = ReplyMarkup("optional", form, TOOLS, must_call=forced, given=text[:cut])
        new = [part[max(0, cut - text.index(part)) :] for part in (thought, answer)]
        assert parse(markup, text[cut:]) == (*new, calls)
