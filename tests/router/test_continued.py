"""Replies that go on with the last message."""

import dataclasses
import json

import pytest

from splitserve import LLM
from splitserve.router.core.conversation import Conversation
from splitserve.router.pipeline.preparation import MAX_CONTINUED_CALL_CHARACTERS
from splitserve.router.text.chat_template import ChatTemplate
from splitserve.router.text.markup import find_beginning
from tests.support.scripted import ScriptedBackend, ask, family_model, only_choice, parts_of

pytestmark = pytest.mark.anyio

TOOLS = [{"type": "function", "function": {"name": "get"}}]
CALL = '<tool_call>\n{"name": "get", "arguments": {"a": 1}}\n</tool_call>'
OK = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
ANSWER = "m.content.split('</think>')[-1]"
# What templates make of an assistant's message, and how they open a new one.
TEMPLATES = {
    "keeps it": ("{{ m.content }}", ""),
    "trims it": ("{{ m.content | trim }}", ""),
    "strips its thinking": ("{{ " + ANSWER + " }}", "<think>\n"),
    "thinks only if asked": ("{{ " + ANSWER + " }}", "<think>{{ '</think>' if not thinking }}"),
    "writes thinking before it": (
        "<think>\n{{ m.reasoning_content }}\n</think>\n\n{{ " + ANSWER + ".lstrip() }}",
        "<think>\n",
    ),
    "closes thinking before it": ("</think>{{ " + ANSWER + " }}", "<think>"),
}


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return family_model(tiny, tmp_path_factory.mktemp("hermes") / "m", "hermes")


def with_template(model, turn, opening=""):
    source = (
        "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}" + turn + "{% else %}"
        "{{ m.content }}{% endif %}|{% endfor %}"
        "{% if add_generation_prompt %}assistant:" + opening + "{% endif %}"
    )
    return dataclasses.replace(model, chat_template=ChatTemplate(source, {}))


def continuing(content, **message):
    last = {"role": "assistant", "content": content, **message}
    return {"messages": [{"role": "user", "content": "hi"}, last], "continue_final_message": True}


@pytest.mark.parametrize("template", TEMPLATES)
async def test_thinking_goes_on_from_where_the_message_leaves_it(model, template):
    model = with_template(model, *TEMPLATES[template])
    cases = [
        ("<think>\nSix times seven is", " 42.\n</think>\n\nYes.", (" 42.", "Yes.")),
        ("<think>\nSo ", "42</think>Yes.", ("42", "Yes.")),
        ("<think>\nSo</thi", "nk>\n\nYes.", ("", "Yes.")),
        ("<thi", "nk>So</think>Yes.", ("So", "Yes.")),
        ("<think>So</think>\n\nWrite ", "<think>a</think>", ("", "<think>a</think>")),
        ("Write", " <think>a</think>", ("", " <think>a</think>")),
    ]
    for content, script, expected in cases:
        choice = await only_choice(model, script, skip_special_tokens=False, **continuing(content))
        assert parts_of(choice)[:2] == expected, content


@pytest.mark.parametrize("template", TEMPLATES)
async def test_thinking_in_its_own_field_is_open_until_there_is_content(model, template):
    model, script = with_template(model, *TEMPLATES[template]), " 42.</think>Yes."
    choice = await only_choice(model, script, **continuing(None, reasoning_content="It is"))
    assert parts_of(choice) == (" 42.", "Yes.", [])
    choice = await only_choice(model, " 42.", **continuing("So", reasoning_content="It is"))
    assert parts_of(choice) == ("", " 42.", [])


async def test_a_template_that_opens_the_thinking_of_every_turn_is_followed(model):
    model = with_template(model, "<think>\n{{ m.content }}", "<think>\n")
    choice = await only_choice(model, " 42.</think>Yes.", **continuing("It is"))
    assert parts_of(choice) == (" 42.", "Yes.", [])


@pytest.mark.parametrize("template", [name for name in TEMPLATES if TEMPLATES[name][1]])
def test_a_message_that_only_closes_its_thinking_has_it_opened_once(model, template):
    content = 'So.</think>\n\n{"ok":'
    chat = Conversation(**continuing(content))
    prompt = with_template(model, *TEMPLATES[template]).chat_template.render(chat)
    assert "".join(prompt.split()).endswith('assistant:<think>So.</think>{"ok":')
    assert find_beginning(chat, prompt, thinks=True) == ("begun", content)


async def test_an_empty_message_may_still_begin_to_think(model):
    choice = await only_choice(model, "<think>So</think>Yes.", **continuing(""))
    assert parts_of(choice) == ("So", "Yes.", [])


async def test_a_users_message_is_continued_as_text(model):
    choice = await only_choice(model, " a</think>b", **continuing("<think>", role="user"))
    assert parts_of(choice) == ("", " a</think>b", [])


async def test_a_call_that_began_in_the_message_arrives_whole(model):
    begun, rest = f"Wait.\n{CALL[:-18]}", CALL[-18:]
    choice = await only_choice(model, rest, tools=TOOLS, **continuing(begun))
    assert parts_of(choice) == ("", "", [("get", '{"a": 1}')])
    assert choice["finish_reason"] == "tool_calls"


async def test_of_a_begun_call_that_goes_wrong_only_the_new_text_arrives(model):
    choice = await only_choice(model, "t me", tools=TOOLS, **continuing('<tool_call>{"name": "le'))
    assert parts_of(choice) == ("", "t me", [])


async def test_a_stop_string_must_lie_in_the_new_text(model):
    for tools in (None, TOOLS):
        choice = await only_choice(
            model, "23.12", stop=[".1", "12"], tools=tools, **continuing("1")
        )
        assert parts_of(choice)[1] == "23"


async def test_the_calls_that_all_choices_must_parse_are_limited(model):
    begun = '<tool_call>{"name": "' + "the " * (MAX_CONTINUED_CALL_CHARACTERS // 4 // 128)
    reply = await ask(ScriptedBackend(model), tools=TOOLS, n=128, **continuing(begun))
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "messages")


@pytest.fixture(scope="module")
def llm(tiny, tmp_path_factory):
    family_model(tiny, folder := tmp_path_factory.mktemp("engine") / "m", "hermes")
    with LLM(folder, device="cpu", kv_cache_gb=0.01, threads=1) as llm:
        yield llm


def generate(llm, content, **options):
    [result] = llm.chat(continuing(content)["messages"], continue_final_message=True, **options)
    return result


@pytest.mark.parametrize(
    ("thought", "begun"), [("", '{"ok":'), ("", '{\n  "ok": t'), ("<think>So</think>\n\n", '{"o')]
)
def test_the_message_and_the_reply_together_have_the_form(llm, thought, begun):
    for choice in generate(llm, thought + begun, json_schema=OK, n=3, seed=0).choices:
        assert json.loads(begun + choice.text) in ({"ok": True}, {"ok": False})
        assert (choice.reasoning_content, choice.finish_reason) == ("", "stop")


def test_a_form_binds_only_once_the_messages_thinking_is_closed(llm, model):
    letter, unthink = model.tokenizer.token_id("x"), model.tokenizer.added_id("</think>")
    options = {"logit_bias": {letter: 100}, "max_tokens": 3}
    [choice] = generate(llm, "<think>So", json_schema=OK, **options).choices
    assert (choice.reasoning_content, choice.text) == ("xxx", "")
    [choice] = generate(llm, "<think>So", json_schema=OK, logit_bias={unthink: 100}, seed=0).choices
    assert (choice.token_ids[0], json.loads(choice.text).keys()) == (unthink, {"ok"})


@pytest.mark.parametrize("begun", ['<tool_call>\n{"na', CALL.partition('"a"')[0] + '"ok": f'])
def test_a_forced_call_is_completed_and_no_stop_string_cuts_it(llm, begun):
    tools = [{"type": "function", "function": {"name": "get", "parameters": OK}}]
    options = {"tool_choice": "required", "parallel_tool_calls": False, "stop": "\n", "seed": 0}
    [choice] = generate(llm, begun, tools=tools, **options).choices
    [call] = choice.tool_calls
    assert (call.name, json.loads(call.arguments).keys()) == ("get", {"ok"})
    assert (choice.text, choice.finish_reason) == ("", "tool_calls")
