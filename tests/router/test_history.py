"""Seeded conversations on many templates. CHAT_TEMPLATES names a folder of others to try."""

import contextlib
import json
import re

import jinja2
import pytest

from splitserve.router.api.openai.bodies import ChatBody
from splitserve.router.core.conversation import Conversation
from splitserve.router.text.chat_template import ChatTemplate
from tests.support.chat_templates import SPECIAL_TOKENS, templates_to_test, transformers_prompt
from tests.support.conversations import any_conversation, ordinary_conversation

SOURCES = templates_to_test()
QUESTION = {"role": "user", "content": "Six times seven?"}


@pytest.fixture(scope="module", params=SOURCES)
def source(request):
    return SOURCES[request.param]


@pytest.fixture(scope="module")
def template(source):
    return ChatTemplate(source, SPECIAL_TOKENS)


def conversation(sample, **fields):
    body = {"messages": sample.messages, "tools": sample.tools, **fields}
    return ChatBody.parse(json.dumps(body).encode()).request().input


def oracle(source, messages, tools=None, **options):
    """Empty if the template fails, even with the list of tools or the system message it needs."""
    with_system = [{"role": "system", "content": ""}, *messages]
    for given, listed in [(messages, tools), (messages, tools or []), (with_system, tools)]:
        with contextlib.suppress(jinja2.TemplateError, TypeError, ValueError):
            return transformers_prompt(source, given, tools=listed, **options)
    return ""


def strips_past_thinking(source):
    """From the field if it reads that, and otherwise from the content."""
    reply = {"role": "assistant", "content": "<think>Easy</think>42."}
    if re.search(r"reasoning_content|\b(m|message)\.thinking", source):
        reply |= {"content": "42.", "reasoning_content": "Easy"}
    return oracle(source, [QUESTION, reply, QUESTION, reply, QUESTION]).count("Easy") < 2


@pytest.mark.parametrize("count", [40, pytest.param(500, marks=pytest.mark.slow)])
def test_every_piece_of_text_is_in_the_prompt(source, template, count):
    keeps_thinking = not strips_past_thinking(source)
    for seed in range(count):
        sample = any_conversation(seed)
        variables = {"enable_thinking": seed % 2 == 0}
        prompt = template.render(conversation(sample, chat_template_kwargs=variables))
        pieces = sample.pieces + (sample.thoughts if keeps_thinking else [])
        assert [piece for piece in pieces if piece not in prompt] == [], seed
        places = [prompt.index(piece) for piece in sample.in_order]
        assert places == sorted(places), seed


def test_the_thinking_of_a_tool_loop_is_kept_wherever_transformers_keeps_it(source, template):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {}}}
    reply = {"role": "assistant", "content": "", "reasoning_content": "Easy", "tool_calls": [call]}
    messages = [QUESTION, reply, {"role": "tool", "content": "42", "tool_call_id": call["id"]}]
    theirs = oracle(source, messages, enable_thinking=True)
    ours = template.render(Conversation(messages, template_kwargs={"enable_thinking": True}))
    assert "Easy" in ours or ("Easy" not in theirs and strips_past_thinking(source))


def test_what_the_template_takes_whole_gives_the_prompt_of_transformers(source, template):
    compared = 0
    for seed in range(20):
        sample = ordinary_conversation(seed)
        options = {"tools": sample.tools or None, "add_generation_prompt": True}
        theirs = oracle(source, sample.messages, **options)
        # Python's own spelling of an object is not what any model writes.
        if all(piece in theirs for piece in sample.pieces) and "{'word" not in theirs:
            assert template.render(conversation(sample)) == theirs, seed
            compared += 1
    assert compared


@pytest.mark.parametrize("content", ["The answer is ", "It is", " {\n", ""])
def test_a_continued_text_gives_the_prompt_of_transformers(source, template, content):
    messages = [QUESTION, {"role": "assistant", "content": content}]
    theirs = oracle(source, messages, continue_final_message=True)
    assert template.render(Conversation(messages, continue_final_message=True)) == theirs


@pytest.mark.parametrize("enable_thinking", [False, True])
@pytest.mark.parametrize(
    ("final", "is_open"),
    [
        ({"content": "<think>\nSix sevens are"}, True),
        ({"content": "", "reasoning_content": "Six sevens are"}, True),
        ({"content": "<think>\nSix sevens are\n</think>\n\nIt is"}, False),
        ({"content": "It is", "reasoning_content": "Six sevens are"}, False),
    ],
)
def test_the_thinking_of_a_continued_message_is_in_the_prompt(
    template, final, is_open, enable_thinking
):
    chat = Conversation(
        [QUESTION, {"role": "assistant", **final}],
        template_kwargs={"enable_thinking": enable_thinking},
        continue_final_message=True,
    )
    turn = template.render(chat).partition(QUESTION["content"])[2]
    before, thought, after = turn.partition("Six sevens are")
    assert thought
    assert before.count("<think>") <= 1
    assert "</think>" not in before
    assert after == "" if is_open else after.endswith("It is")
