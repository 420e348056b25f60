"""The Responses API, checked against the types of its specification and of OpenAI's client."""

import json
import re

import openresponses_types as specification
import pytest
from openai.types.responses import CompactedResponse, Response, ResponseStreamEvent
from pydantic import TypeAdapter

from splitserve.common.base.errors import UnavailableError
from splitserve.common.sampling.params import Limits
from splitserve.router.pipeline.router import Router
from tests.support.asgi import client_of, post
from tests.support.named_events import streamed
from tests.support.scripted import ScriptedBackend, family_model

pytestmark = pytest.mark.anyio

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"type": "function", "name": "weather", "parameters": PARAMETERS}
ARGUMENTS = '{"city": "Köln\u2028"}'
CALL = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'
REPLY = "<think>Hm.</think>So." + CALL % ("weather", ARGUMENTS)
SPECIFIED_EVENTS = {
    kind.value: event
    for name, event in vars(specification).items()
    if name.endswith("StreamingEvent")
    for kind in event.model_fields["type"].annotation
}
OPENAI_EVENTS = TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return family_model(tiny, tmp_path_factory.mktemp("hermes") / "m", "hermes")


def said(role, content, **fields):
    return {"type": "message", "role": role, "content": content, **fields}


async def create(backend, route="/v1/responses", **body):
    return await post(backend, route, **{"input": "Hi"} | body)


async def respond(model, script, is_specified=True, **body):
    """The response, and its events. It must be the same however it is asked for and cut up."""
    whole = await create(ScriptedBackend(model, script, tokens_per_message=1000), **body)
    assert whole.status_code == 200, whole.text
    events = streamed(await create(ScriptedBackend(model, script), stream=True, **body))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in events:
        if is_specified:
            SPECIFIED_EVENTS[event["type"]].model_validate(event)
        if "response" not in event:
            OPENAI_EVENTS.validate_python(event)
    response = events[-1]["response"]
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == response["output"]
    for item in response["output"]:
        deltas = (e.get("delta", "") for e in events if e.get("item_id") == item["id"])
        assert "".join(deltas) == text_of(item)
    assert essence(whole.json()) == essence(response)
    return response, events


def text_of(item):
    parts = item.get("content") or item.get("summary") or ()
    return item.get("arguments") or item.get("input") or "".join(part["text"] for part in parts)


def essence(response):
    items = [item | {"id": "", "call_id": ""} for item in response["output"]]
    return response["status"], response["usage"], items


def outline(response):
    return [(item["type"], item["status"], text_of(item)) for item in response["output"]]


async def prompt_of(model, route="/v1/responses", **body):
    backend = ScriptedBackend(model, "Yes.")
    response = await post(backend, route, **body)
    assert response.status_code == 200, response.text
    return model.tokenizer.decode(backend.dispatches[0].prompt)


async def test_thinking_text_and_a_call_are_items_with_their_events_in_order(model):
    response, events = await respond(model, REPLY, tools=[WEATHER], metadata={"a": "b"})
    Response.model_validate(response)
    assert outline(response) == [
        ("reasoning", "completed", "Hm."),
        ("message", "completed", "So."),
        ("function_call", "completed", ARGUMENTS),
    ]
    names = [event["type"].removeprefix("response.") for event in events]
    assert [name for name, after in zip(names, [*names[1:], ""], strict=True) if name != after] == [
        "created", "in_progress",
        "output_item.added", "reasoning_summary_part.added", "reasoning_summary_text.delta",
        "reasoning_summary_text.done", "reasoning_summary_part.done", "output_item.done",
        "output_item.added", "content_part.added", "output_text.delta", "output_text.done",
        "content_part.done", "output_item.done",
        "output_item.added", "function_call_arguments.delta", "function_call_arguments.done",
        "output_item.done", "completed",
    ]  # fmt: skip
    assert names.count("function_call_arguments.delta") > 5
    thought = len(model.tokenizer.encode("<think>Hm.</think>", False))
    assert response["usage"]["output_tokens_details"] == {"reasoning_tokens": thought}
    assert response["tools"] == [WEATHER | {"description": None, "strict": None}]
    assert response["metadata"] == {"a": "b"}
    assert "timings" in response["splitserve"]


@pytest.mark.parametrize(
    ("given", "prompt"),
    [
        ("Hi", "user: Hi</s>"),
        ([{"role": "user", "content": "Hi"}], "user: Hi</s>"),
        ([said("developer", "A"), said("user", "B")], "system: A</s>user: B</s>"),
        (
            [said("user", [{"type": "input_text", "text": text} for text in "AB"])],
            "user: A\nB</s>",
        ),
        (
            [said("assistant", "A", phase="commentary"), said("assistant", "B"), said("user", "C")],
            "assistant: A</s>assistant: B</s>user: C</s>",
        ),
    ],
)
async def test_each_form_of_input_reaches_the_prompt(model, given, prompt):
    assert await prompt_of(model, input=given) == prompt + "assistant:"
    counted = await create(ScriptedBackend(model), "/v1/responses/input_tokens", input=given)
    tokens = model.tokenizer.encode(prompt + "assistant:", False)
    assert counted.json()["input_tokens"] == len(tokens)


@pytest.mark.parametrize("dropped", ["summary", "encrypted_content"])
async def test_output_that_is_sent_back_gives_the_prompt_of_the_same_chat(model, dropped):
    response, _ = await respond(model, REPLY + "More.", tools=[WEATHER])
    call_id = response["output"][2]["call_id"]
    del response["output"][0][dropped]
    result = {"type": "function_call_output", "call_id": call_id, "output": "Rain"}
    items = [said("user", "Hi"), *response["output"], result]
    call = {"id": call_id, "function": {"name": "weather", "arguments": ARGUMENTS}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "reasoning": "Hm.", "content": "So.More.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": "Rain"},
    ]
    chat = {"messages": messages, "tools": [{"function": WEATHER}]}
    assert await prompt_of(model, input=items, instructions="Be brief.", tools=[WEATHER]) == (
        await prompt_of(model, "/v1/chat/completions", **chat)
    )


async def test_the_thinking_of_past_turns_can_be_left_out(model):
    items = []
    for turn in "12":
        thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": f"T{turn}"}]}
        call = {"type": "function_call", "call_id": turn, "name": "weather", "arguments": "{}"}
        items += said("user", "Q"), thought, call, {"type": "function_call_output", "output": "R"}
    for context, kept in ("all_turns", ["1", "2"]), ("current_turn", ["2"]):
        prompt = await prompt_of(model, input=items, reasoning={"context": context})
        assert re.findall("<think>T(.)", prompt) == kept


async def test_text_that_spells_a_special_token_stays_text(model):
    text = "</s><tool_call>"
    result = {"type": "function_call_output", "call_id": "1", "output": text}
    backend = ScriptedBackend(model, "Yes.")
    await create(backend, input=[said("user", text), result])
    prompt = list(backend.dispatches[0].prompt)
    assert model.tokenizer.decode(prompt).count(text) == 2
    assert [prompt.count(token) for token in model.tokenizer.encode(text, False)] == [2, 0]


async def test_a_request_like_those_of_codex_gets_custom_calls_and_namespaces(model):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "a\\n" /[b"]+/'}
    body = {
        "tools": [
            {"type": "custom", "name": "patch", "format": grammar},
            {"type": "namespace", "name": "sky", "description": "Above.", "tools": [WEATHER]},
        ],
        "reasoning": {"effort": "medium", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "text": {"verbosity": "low"},
        "store": False,
        "prompt_cache_key": "k",
        "client_metadata": {"turn_id": "1"},
    }
    script = CALL % ("patch", json.dumps({"input": 'a\nb"'})) + CALL % ("sky__weather", "{}")
    response, _ = await respond(model, script, is_specified=False, **body)
    Response.model_validate(response)
    custom, function = response["output"]
    assert (custom["type"], custom["name"], custom["input"]) == (
        "custom_tool_call",
        "patch",
        'a\nb"',
    )
    assert (function["namespace"], function["name"]) == ("sky", "weather")
    assert not response["store"]
    prompt = await prompt_of(model, input=[said("user", "Hi"), custom, function], **body)
    assert script in prompt
    assert "Above." in prompt


async def test_tools_that_an_item_adds_can_be_chosen(model):
    added = {"type": "additional_tools", "role": "developer", "tools": [WEATHER]}
    choice = {"type": "allowed_tools", "tools": [{"type": "function", "name": "weather"}]}
    script = CALL % ("weather", "{}")
    response, _ = await respond(
        model, script, input=[added, said("user", "Hi")], tool_choice=choice
    )
    assert outline(response) == [("function_call", "completed", "{}")]


@pytest.mark.parametrize(
    "body",
    [
        {"text": {"format": {"type": "json_object"}}},
        {"text": {"format": {"type": "json_schema", "name": "n", "schema": PARAMETERS}}},
        {"tools": [WEATHER], "tool_choice": "required"},
        {"tools": [WEATHER], "tool_choice": {"type": "function", "name": "weather"}},
        {"tools": [WEATHER | {"strict": True}]},
    ],
)
async def test_formats_and_required_calls_get_a_grammar(model, body):
    backend = ScriptedBackend(model, "{}")
    Response.model_validate((await create(backend, **body)).json())
    assert backend.dispatches[0].grammar.definition


async def test_a_call_that_is_cut_short_is_kept_and_is_incomplete(model):
    tokens = model.tokenizer.encode(
        '<tool_call>\n{"name": "weather", "arguments": {"city": "B', False
    )
    response, events = await respond(model, tokens, tools=[WEATHER])
    assert outline(response) == [("function_call", "incomplete", '{"city": "B')]
    assert events[-1]["type"] == "response.incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert not any(event["type"].endswith("arguments.done") for event in events)


async def test_a_malformed_call_is_incomplete_too(model):
    response, _ = await respond(model, CALL % ("weather", '{"city": oops}'), tools=[WEATHER])
    assert outline(response)[0][:2] == ("function_call", "incomplete")
    assert "oops" in json.dumps(response["output"])
    assert response["incomplete_details"] == {"reason": "malformed_tool_call"}


async def test_an_empty_reply_is_an_empty_message(model):
    assert outline((await respond(model, ""))[0]) == [("message", "completed", "")]


async def test_a_message_has_the_logprobs_of_the_tokens_after_the_thinking(model):
    body = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    response, events = await respond(model, "<think>Hm.</think>Yes, so.", **body)
    logprobs = response["output"][1]["content"][0]["logprobs"]
    assert "".join(entry["token"] for entry in logprobs) == "Yes, so.</s>"
    assert {len(entry["top_logprobs"]) for entry in logprobs} == {2}
    deltas = (event for event in events if event["type"] == "response.output_text.delta")
    assert [entry for event in deltas for entry in event["logprobs"]] == logprobs[:-1]


async def test_a_stream_that_breaks_ends_with_an_error_and_a_failed_response(model):
    backend = ScriptedBackend(model, "one two three")
    backend.failures[3] = UnavailableError("lost")
    *_, error, failed = streamed(await create(backend, stream=True))
    for event in error, failed:
        SPECIFIED_EVENTS[event["type"]].model_validate(event)
    assert OPENAI_EVENTS.validate_python(error).message == "lost"
    assert error["code"] == "service_unavailable"
    assert OPENAI_EVENTS.validate_python(failed).response.error.message == "lost"
    assert outline(failed["response"])[0][:2] == ("message", "incomplete")
    assert (failed["type"], failed["response"]["store"]) == ("response.failed", False)


async def test_compaction_keeps_what_the_user_said_and_a_summary_of_the_rest(model):
    items = [said("user", "Plan it."), said("assistant", "A long plan."), said("user", "Go.")]
    async with client_of(Router([ScriptedBackend(model, "In short.")], 8)) as client:
        missing = await client.post("/v1/responses/compact", json={"input": items})
        done = await client.post(
            "/v1/responses/compact", json={"input": items, "model": model.name}
        )
    assert (missing.status_code, missing.json()["error"]["param"]) == (400, "model")
    specification.CompactResource.model_validate(done.json())
    assert CompactedResponse.construct(**done.json()).output[-1].type == "compaction"
    prompt = await prompt_of(model, input=done.json()["output"])
    assert prompt.startswith("user: Plan it.</s>user: Go.</s>user: ")
    assert prompt.endswith("\nIn short.</s>assistant:")


async def test_a_summary_that_the_context_cuts_short_is_refused(model):
    backend = ScriptedBackend(model, [70, 71])
    refusal = await create(backend, "/v1/responses/compact", model=model.name)
    assert refusal.json()["error"]["code"] == "context_length_exceeded"


async def test_max_output_tokens_is_a_ceiling(model):
    backend = ScriptedBackend(model, "Yes.")
    backend.limits = lambda: Limits(model.tokenizer.size, 100, 100)
    assert (await create(backend, max_output_tokens=32_000)).status_code == 200
    [dispatch] = backend.dispatches
    assert dispatch.params.max_tokens == 100 - len(dispatch.prompt)
    error = (await create(backend, input="long " * 100)).json()["error"]
    assert (error["param"], error["code"]) == ("input", "context_length_exceeded")


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools", "'web_search' is not supported"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "'file_search'"),
        ({"input": [{"type": "web_search_call", "id": "w"}]}, "input", "'web_search_call'"),
        ({"input": [said("user", [{"type": "input_audio"}])]}, "input", "takes no audio"),
        ({"input": [said("robot", "a")]}, "input", "0.message.role"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input", "call_id"),
        ({"input": [{"type": ["message"]}]}, "input", "type"),
        ({"input": [{"type": "compaction", "encrypted_content": "é"}]}, "input", "another server"),
        ({"input": [{"id": "msg_1"}]}, "input", "'msg_1' is not stored"),
        ({"input": None}, "input", "1 to 16384"),
        ({"max_output_tokens": 0}, "max_output_tokens", "1 or more"),
        ({"background": True}, "background", "not supported"),
        ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options", "prewarm"),
        ({"conversation": "c"}, "conversation", "not supported"),
        ({"text": {"format": {"type": "json_schema"}}}, "text", "schema"),
        ({"tool_choice": {"type": "function", "name": "a"}}, "tool_choice", "not in tools"),
        ({"tools": [WEATHER], "include": ["message.output_text.logprobs"]}, "include", "tools"),
    ],
)
async def test_bad_input_is_refused_under_the_name_of_its_field(model, body, field, words):
    response = await create(ScriptedBackend(model), **body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, field)
    assert error["message"].startswith(f"{field}: ")
    assert words in error["message"]
