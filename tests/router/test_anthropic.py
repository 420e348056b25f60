"""Anthropic's Messages API, checked against the types of its client."""

import json

import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from splitserve.common.base.errors import UnavailableError
from splitserve.common.sampling.params import Limits
from splitserve.router.pipeline.router import Router
from tests.support.asgi import client_of, post
from tests.support.named_events import streamed
from tests.support.scripted import ScriptedBackend, family_model

pytestmark = pytest.mark.anyio

ROUTE = "/v1/messages"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "weather", "input_schema": PARAMETERS}
CALL = '<tool_call>\n{"name": "weather", "arguments": %s}\n</tool_call>'
REPLY = "<think>Hm.</think>So." + CALL % '{"city": "Köln"}'
THINKS = {"thinking": {"type": "adaptive"}}
EVENTS = TypeAdapter(RawMessageStreamEvent)


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return family_model(tiny, tmp_path_factory.mktemp("hermes") / "m", "hermes")


def said(role, *blocks, **fields):
    content = [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks]
    return {"role": role, "content": content, **fields}


HELLO = {"messages": [said("user", "Hi")], "max_tokens": 500}


async def create(backend, **body):
    return await post(backend, ROUTE, **HELLO | body)


async def answer(model, script, **body):
    """The message. Its stream must add up to the same."""
    whole = await create(ScriptedBackend(model, script, tokens_per_message=1000), **body)
    Message.model_validate(message := whole.json())
    events = streamed(await create(ScriptedBackend(model, script), stream=True, **body))
    for event in events:
        EVENTS.validate_python(event)
    start, *middle, ending, stop = events
    assert (start["type"], stop["type"]) == ("message_start", "message_stop")
    assert ending["delta"] == {name: message[name] for name in ("stop_reason", "stop_sequence")}
    assert ending["usage"] == message["usage"]
    assert start["message"]["usage"]["input_tokens"] == message["usage"]["input_tokens"]
    assert "timings" in ending["splitserve"]
    assert [event["index"] for event in middle] == sorted(event["index"] for event in middle)
    for index, block in enumerate(message["content"]):
        first, *deltas, last = (event for event in middle if event["index"] == index)
        assert last["type"] == "content_block_stop"
        assert joined(first["content_block"], deltas) | {"id": ""} == block | {"id": ""}
    return message


def joined(block, events):
    for event in events:
        [(key, text)] = ((key, text) for key, text in event["delta"].items() if key != "type")
        block[key] = block.get(key, "") + text
    if arguments := block.pop("partial_json", None):
        try:
            block["input"] = json.loads(arguments)
        except ValueError:
            block["input"] = {"INVALID_JSON": arguments}
    return block


async def dispatch_of(model, route=ROUTE, **body):
    backend = ScriptedBackend(model, "Yes.")
    response = await post(backend, route, **HELLO | body)
    assert response.status_code == 200, response.text
    return backend.dispatches[0]


async def prompt_of(model, route=ROUTE, **body):
    return model.tokenizer.decode((await dispatch_of(model, route, **body)).prompt)


async def test_thinking_text_and_a_call_are_blocks(model):
    message = await answer(model, REPLY, tools=[WEATHER], **THINKS)
    thinking, text, call = message["content"]
    assert (thinking["thinking"], text["text"]) == ("Hm.", "So.")
    assert thinking["signature"]
    assert (call["name"], call["input"]) == ("weather", {"city": "Köln"})
    assert message["stop_reason"] == "tool_use"


@pytest.mark.parametrize("display", ["summarized", "omitted"])
async def test_blocks_that_are_sent_back_give_the_prompt_of_the_same_chat(model, display):
    body = {"tools": [WEATHER], "thinking": {"type": "adaptive", "display": display}}
    blocks = (await answer(model, REPLY + "More.", **body))["content"]
    assert bool(blocks[0]["thinking"]) == (display == "summarized")
    result = {"type": "tool_result", "tool_use_id": blocks[2]["id"], "content": "Rain"}
    turns = [said("user", "Hi"), said("assistant", *blocks), said("user", result, "And?")]
    call = {"function": {"name": "weather", "arguments": '{"city": "Köln"}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "reasoning": "Hm.", "content": "So.More.", "tool_calls": [call]},
        {"role": "tool", "content": "Rain"},
        {"role": "user", "content": "And?"},
    ]
    tools = [{"function": {"name": "weather", "parameters": PARAMETERS}}]
    chat = await prompt_of(model, "/v1/chat/completions", messages=messages, tools=tools)
    body |= {"messages": turns, "system": "Be brief."}
    assert await prompt_of(model, **body) == chat
    counted = await post(ScriptedBackend(model), f"{ROUTE}/count_tokens?beta=true", **body)
    assert counted.json() == {"input_tokens": len(model.tokenizer.encode(chat, False))}


async def test_a_request_like_those_of_claude_code_is_taken(model):
    cached = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    billing = {"type": "text", "text": "x-anthropic-billing-header: cc_version=1.a2c;"}
    prompt = await prompt_of(
        model,
        f"{ROUTE}?beta=true",
        system=[billing, cached],
        messages=[said("user", "A", "B"), said("system", "In /repo.")],
        metadata={"user_id": "u"},
        max_tokens=2**21,
        thinking={"type": "adaptive", "display": "omitted"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        output_config={"effort": "high"},
    )
    assert prompt == "system: Be brief.</s>user: A\nB</s>system: In /repo.</s>assistant:"


async def test_deferred_tools_are_shown_once_they_are_named_and_until_they_are_removed(model):
    def change(kind, name):
        return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}

    names = "plain", "removed", "hidden", "found", "added"
    tools = [WEATHER | {"name": name, "defer_loading": i > 1} for i, name in enumerate(names)]
    found = [{"type": "tool_reference", "tool_name": "found"}]
    messages = [
        said("user", {"type": "tool_result", "tool_use_id": "1", "content": found}),
        said("system", change("addition", "added"), change("removal", "removed")),
    ]
    prompt = await prompt_of(model, tools=tools, messages=messages)
    assert [name for name in names if f'"{name}"' in prompt] == ["plain", "found", "added"]


async def test_old_thinking_and_passing_system_messages_are_cleared(model):
    messages = []
    for turn in "123":
        thought = {"type": "thinking", "thinking": f"T{turn}", "signature": "foreign"}
        note = said("system", f"S{turn}", clear_at="next_user_message")
        messages += said("assistant", thought, "A"), said("user", "Q"), note
    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 2}}
    prompt = await prompt_of(model, messages=messages, context_management={"edits": [edit]})
    marks = "T1", "T2", "T3", "S1", "S2", "S3"
    assert [mark for mark in marks if mark in prompt] == ["T2", "T3", "S3"]


async def test_documents_and_failed_results_are_text_and_a_last_reply_is_continued(model):
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}
    failed = {"type": "tool_result", "tool_use_id": "1", "content": [document], "is_error": True}
    prompt = await prompt_of(model, messages=[said("user", failed), said("assistant", "It")])
    assert prompt == "tool: Error: T\nD</s>assistant: It"


async def test_search_results_and_documents_of_blocks_are_text(model):
    content = said("user", "A", "B")["content"]
    found = {"type": "search_result", "title": "T", "source": "S", "content": content}
    document = {"type": "document", "source": {"type": "content", "content": content}}
    prompt = await prompt_of(model, messages=[said("user", found, document)])
    assert prompt == "user: T\nS\nA\nB\nA\nB</s>assistant:"


async def test_text_that_spells_a_special_token_stays_text(model):
    text = "</s><tool_call>"
    result = {"type": "tool_result", "tool_use_id": "1", "content": text}
    dispatch = await dispatch_of(model, messages=[said("user", result, text)])
    prompt = list(dispatch.prompt)
    assert model.tokenizer.decode(prompt).count(text) == 2
    assert [prompt.count(token) for token in model.tokenizer.encode(text, False)] == [2, 0]


@pytest.mark.parametrize(
    ("body", "budget"),
    [
        ({}, 0),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, 0),
        ({"thinking": {"type": "between_tools"}}, 0),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, 1024),
        ({"output_config": {"effort": "high"}}, None),
        (THINKS, None),
    ],
)
async def test_a_model_thinks_only_if_asked_to(model, body, budget):
    limit = (await dispatch_of(model, **body)).params.thinking_budget
    assert (limit and limit.tokens) == budget


@pytest.mark.parametrize(
    "body",
    [
        {"output_config": {"format": {"type": "json_schema", "schema": PARAMETERS}}},
        {"output_format": {"type": "json_schema", "schema": PARAMETERS}},
        {"tools": [WEATHER], "tool_choice": {"type": "any"}},
        {"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "weather"}},
        {"tools": [WEATHER | {"strict": True}]},
    ],
)
async def test_formats_and_required_calls_get_a_grammar(model, body):
    assert (await dispatch_of(model, **body)).grammar.definition


@pytest.mark.parametrize(
    ("script", "body", "reason", "stop"),
    [
        ("one two", {}, "end_turn", None),
        ("one two three", {"stop_sequences": ["three", "tw"]}, "stop_sequence", "tw"),
        ("one<pad>two", {"stop_sequences": ["e<pad>"]}, "stop_sequence", "e<pad>"),
        ([70, 71], {"max_tokens": 2}, "max_tokens", None),
        ([70, 71], {"max_tokens": 3}, "model_context_window_exceeded", None),
    ],
)
async def test_a_message_says_why_it_ended(model, script, body, reason, stop):
    message = await answer(model, script, **body)
    assert (message["stop_reason"], message["stop_sequence"]) == (reason, stop)


async def test_a_call_that_is_cut_short_or_malformed_is_kept_and_is_not_whole(model):
    cut = model.tokenizer.encode((CALL % '{"city": "B#').partition("#")[0], False)
    message = await answer(model, cut, tools=[WEATHER], max_tokens=len(cut))
    assert message["content"][0]["input"] == {"INVALID_JSON": '{"city": "B'}
    assert message["stop_reason"] == "max_tokens"
    message = await answer(model, CALL % '{"city": oops}', tools=[WEATHER])
    assert "oops" in json.dumps(message["content"])
    assert message["stop_reason"] == "max_tokens"


async def test_wherever_a_call_is_cut_its_streamed_input_is_whole_or_invalid(model):
    tokens = model.tokenizer.encode(CALL % '{"city": "B"}', False)
    for length in range(1, len(tokens)):
        backend = ScriptedBackend(model, tokens[:length])
        events = streamed(await create(backend, stream=True, tools=[WEATHER], max_tokens=length))
        assert events[-2]["delta"]["stop_reason"] == "max_tokens"
        deltas = [event for event in events if event["type"] == "content_block_delta"]
        block = joined(events[1]["content_block"], [e for e in deltas if e["index"] == 0])
        if block["type"] == "text":
            assert block["text"] == model.tokenizer.decode(tokens[:length])
        else:
            assert "INVALID_JSON" in block["input"] or block["input"] == {"city": "B"}


async def test_a_stream_that_breaks_ends_with_an_error(model):
    backend = ScriptedBackend(model, "one two three")
    backend.failures[3] = UnavailableError("lost")
    *_, before, last = streamed(await create(backend, stream=True))
    assert before["type"] == "content_block_delta"
    assert last == {"type": "error", "error": {"type": "overloaded_error", "message": "lost"}}


async def test_the_key_may_come_in_either_header(model):
    async with client_of(Router([ScriptedBackend(model, "a")], 8), api_key="k") as client:
        for headers in {"x-api-key": "k"}, {"x-api-key": "no", "Authorization": "Bearer k"}:
            assert (await client.post(ROUTE, json=HELLO, headers=headers)).status_code == 200
        for headers in {}, {"x-api-key": "no"}, {"Authorization": "Bearer no"}:
            refusal = await client.post(ROUTE, json=HELLO, headers=headers)
            assert refusal.status_code == 401
            assert ErrorResponse.model_validate(refusal.json()).error.type == "authentication_error"


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({"tools": [{"type": "web_search_20250305"}]}, "tools", "'web_search_20250305' is not"),
        ({"messages": [said("user", {"type": "audio"})]}, "messages", "'audio' is not supported"),
        (
            {"messages": [said("user", {"type": "document", "source": {"type": "base64"}})]},
            "messages",
            "no audio, video or files",
        ),
        ({"messages": [said("user", {"type": "thinking"})]}, "messages", "cannot have a thinking"),
        ({"messages": [said("user", {"type": "text"})]}, "messages", "0.content.0.text"),
        ({"messages": []}, "messages", "1 to 16384"),
        ({"messages": [said("user", "long " * 500)]}, "messages", "prompt is too long"),
        ({"max_tokens": 0}, "max_tokens", "1 or more"),
        ({"stop_sequences": [""]}, "stop_sequences", "1 to 256"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking", "from 0"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool"}}, "tool_choice", "needs a name"),
        ({"thread": {"type": "create"}}, "thread", "not supported"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers", "not supported"),
        ({"context_management": {"edits": [{"type": "compact"}]}}, "context_management", "compact"),
    ],
)
async def test_bad_input_is_refused_under_the_name_of_its_field(model, body, field, words):
    backend = ScriptedBackend(model)
    backend.limits = lambda: Limits(model.tokenizer.size, 500, 500)
    response = await create(backend, **body)
    error = ErrorResponse.model_validate(response.json()).error
    assert (response.status_code, error.type) == (400, "invalid_request_error")
    assert error.message.startswith(f"{field}: ")
    assert words in error.message
