"""Stop strings and stop tokens, over a back end whose tokens are dictated."""

import pytest

from tests.support.scripted import ScriptedBackend, ask, family_model, only_choice, parts_of

pytestmark = pytest.mark.anyio

HELLO = [{"role": "user", "content": "hello"}]
TOOLS = [{"type": "function", "function": {"name": "get"}}]
CALL = '<tool_call>\n{"name": "get", "arguments": {"a": "b."}}\n</tool_call>'
CALLS = [("get", '{"a": "b."}')]
BOS, EOS = 1, 2


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return family_model(tiny, tmp_path_factory.mktemp("hermes") / "m", "hermes")


def spelled(model, text):
    """With ordinary tokens only."""
    return [token for character in text for token in model.tokenizer.encode(character, False)]


async def test_a_stop_string_that_spells_a_hidden_special_token_fires_at_once(model):
    choice = await only_choice(model, [BOS] * 5, prompt="Hi", stop="<s>")
    assert (choice["text"], choice["finish_reason"], choice["generated"]) == ("", "stop", 1)


@pytest.mark.parametrize(
    ("script", "options", "text", "generated"),
    [
        ("1\n<s>23", {"stop": "\n<s>2"}, "1", 4),
        ("1\n<s>34", {"stop": "\n<s>2"}, "1\n34", 6),
        ("1\n", {"stop": "\n</s>"}, "1", 3),
        ("1<pad>2", {"stop": ["pad", "<", ">2", "<pad>3"]}, "12", 4),
        ("1<pad>23", {"stop": "12"}, "", 3),
        ("1<s>23", {"stop": "<s>2", "include_stop_str_in_output": True}, "12", 3),
        ("1<s>2", {"stop": "<s>", "skip_special_tokens": False}, "1", 2),
        ("1<s>2", {"stop": "<s>", "skip_special_tokens": False, "include_stop_str_in_output": True},
         "1<s>", 2),
        ("<s>1<s>2", {"stop": "<s>", "min_tokens": 1}, "1", 3),
    ],
)  # fmt: skip
async def test_a_hidden_token_matches_only_a_string_that_spells_all_of_it(
    model, script, options, text, generated
):
    choice = await only_choice(model, script, prompt="a", **options)
    assert (choice["text"], choice["generated"]) == (text, generated)


@pytest.mark.parametrize("field", ["include_stop_str_in_output", "no_stop_trim"])
async def test_a_stop_token_is_kept_on_request_unless_it_is_a_skipped_special(model, field):
    tokens = spelled(model, "12")
    for keep, text in ((False, "1"), (True, "12")):
        options = {"stop_token_ids": tokens[-1:], field: keep}
        assert (await only_choice(model, tokens, prompt="a", **options))["text"] == text
    for skip, text in ((True, "1"), (False, "1</s>")):
        options = {"skip_special_tokens": skip, field: True}
        assert (await only_choice(model, "1", prompt="a", **options))["text"] == text


async def test_a_special_token_spelled_by_ordinary_ones_stops_too(model):
    choice = await only_choice(model, spelled(model, "1<s>2"), prompt="a", stop="<s>")
    assert (choice["text"], choice["finish_reason"]) == ("1", "stop")


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize("stop", [".", "\n", "<s>", "</think>"])
async def test_stop_strings_apply_to_the_answer_and_not_to_thinking(model, stop, tools):
    script = f"<think>\nA.\n<s>B\n</think>\n\nYes{stop}No"
    choice = await only_choice(model, script, messages=HELLO, stop=stop, tools=tools)
    assert (parts_of(choice), choice["finish_reason"]) == (("A.\nB", "Yes", []), "stop")


async def test_the_blank_line_after_a_templates_own_empty_thinking_stops_nothing(model):
    options = {"messages": HELLO, "chat_template_kwargs": {"opening": "<think>\n</think>"}}
    choice = await only_choice(model, "\n\nYes\nNo", stop="\n", **options)
    assert parts_of(choice) == ("", "Yes", [])


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
async def test_no_stop_string_fires_in_or_between_calls(model, tool_choice):
    script = f"{CALL}\n{CALL.replace('b.', 'b<s>.')}"
    stop = ["\n", ".", "<s>", "<tool_call>", "</tool_call>"]
    options = {"messages": HELLO, "tools": TOOLS, "tool_choice": tool_choice}
    choice = await only_choice(model, script, stop=stop, **options)
    assert (parts_of(choice), choice["finish_reason"]) == (("", "", CALLS * 2), "tool_calls")


@pytest.mark.parametrize(
    ("script", "stop", "text", "calls"),
    [
        (f"One. {CALL}", ".", "One", []),
        (f"One\n{CALL}\nTwo\nThree", "\n", "OneTwo", CALLS),
        (f"One{CALL}Two", "eT", "OneTwo", CALLS),
        (f"One\n<s>{CALL}", "<s>", "One\n", []),
        (f"{CALL}\n<s>Two", "<s>", "", CALLS),
        ("<tool_call>No. More", ".", "<tool_call>No", []),
    ],
)
async def test_text_beside_calls_is_stopped(model, script, stop, text, calls):
    choice = await only_choice(model, script, messages=HELLO, tools=TOOLS, stop=stop)
    assert parts_of(choice) == ("", text, calls)


async def test_a_call_that_max_tokens_cuts_short_is_not_reported_as_stopped(model):
    script = model.tokenizer.encode(CALL[:20], False)
    choice = await only_choice(model, script, messages=HELLO, tools=TOOLS, stop="\n")
    assert (parts_of(choice), choice["finish_reason"]) == (("", CALL[:20], []), "length")


@pytest.mark.parametrize(("min_tokens", "text"), [(1, "1"), (2, "1\n2")])
async def test_min_tokens_goes_by_the_token_even_where_the_parser_held_it(model, min_tokens, text):
    options = {"messages": HELLO, "tools": TOOLS, "min_tokens": min_tokens}
    assert parts_of(await only_choice(model, "1\n2\n3", stop="\n", **options))[1] == text


async def test_a_stop_string_ends_an_answer_that_has_a_form(model):
    options = {"messages": HELLO, "stop": ",", "guided_regex": "[0-9,]+"}
    choice = await only_choice(model, "<think>a,b</think>1,2", **options)
    assert parts_of(choice) == ("a,b", "1", [])


async def test_a_forced_call_is_ended_by_no_stop_token_of_ordinary_text(model):
    [newline], closer = spelled(model, "\n"), model.tokenizer.added_id("</tool_call>")
    backend = ScriptedBackend(model, CALL)
    for tool_choice in ("auto", "required"):
        options = {"tools": TOOLS, "tool_choice": tool_choice, "stop_token_ids": [newline, closer]}
        await ask(backend, messages=HELLO, **options)
    sent = [dispatch.params.stop_token_ids for dispatch in backend.dispatches]
    assert sent == [{EOS, newline, closer}, {EOS, closer}]
