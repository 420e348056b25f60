"""Options to wire messages, and wire messages to results, with no server."""

import subprocess
import sys

import numpy as np
import pytest

import splitserve
from splitserve import InvalidRequestError, Stream, ToolCall, UnavailableError
from splitserve.client.requests import chat_call, completion_call
from splitserve.protos.v1 import inference_pb2 as wire

VALUES = {
    "logit_bias": {5: 1.0},
    "stop": ["a"],
    "stop_token_ids": [5],
    "allowed_token_ids": [5],
    "bad_words": ["a"],
    "json_schema": {"type": "object"},
    "choice": ["a"],
    "tools": [{"name": "f"}],
    "chat_template_kwargs": {"a": 1},
    **dict.fromkeys(
        ["regex", "grammar", "cache_salt", "lora", "logprobs_mode", "tool_choice"], "a"
    ),
    "reasoning_effort": "low",
}


def test_the_client_loads_no_torch_and_the_package_loads_nothing():
    script = """
import sys, splitserve
assert "grpc" not in sys.modules and "Client" in dir(splitserve)
with_tensors = {"LLM", "AsyncLLM", "TensorShard", "WeightOffer"}
names = {name: getattr(splitserve, name) for name in set(splitserve.__all__) - with_tensors}
names["Client"]().close()
assert "grpc" in sys.modules and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-P", "-c", script], check=True, timeout=120)


def test_every_option_changes_the_call_in_its_own_way_and_none_is_unset():
    kinds = splitserve.ChatOptions.__annotations__
    values = {name: VALUES.get(name, True if kinds[name] == bool | None else 1) for name in kinds}
    calls = {repr(chat_call("Hi", {name: value})) for name, value in values.items()}
    assert len(calls | {repr(chat_call("Hi", {}))}) == len(kinds) + 1
    assert chat_call("Hi", dict.fromkeys(kinds)) == chat_call("Hi", {})


def test_every_sampling_field_is_an_option():
    fields = set(wire.SamplingParams.DESCRIPTOR.fields_by_name)
    assert fields <= set(splitserve.Options.__annotations__)


def test_zero_is_a_value_and_an_array_is_a_prompt():
    request = completion_call(np.array([4, 5]), {"temperature": 0, "stop": "ab"}).request
    assert request.sampling.HasField("temperature")
    assert (list(request.prompt_token_ids.ids), list(request.stop)) == ([4, 5], ["ab"])


@pytest.mark.parametrize(
    ("messages", "options", "field"),
    [
        ("Hi", {"max_tokens": "many"}, "max_tokens"),
        ("Hi", {"seed": 2**64}, "seed"),
        ("Hi", {"choice": "yes"}, "choice"),
        ("Hi", {"regex": "a", "grammar": "b"}, "grammar"),
        ("Hi", {"json_schema": {"maximum": float("nan")}}, "json_schema"),
        ("Hi", {"timeout": float("nan")}, "timeout"),
        ("Hi", {"tools": [{"description": "nameless"}]}, "tools"),
        ("\ud800", {}, "messages"),
        (["Hi"], {}, "messages"),
        ([{"content": "Hi"}], {}, "messages"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "messages"),
    ],
)
def test_a_value_of_the_wrong_shape_is_named(messages, options, field):
    with pytest.raises(InvalidRequestError) as refusal:
        chat_call(messages, options)
    assert refusal.value.field == field


def test_an_unknown_option_is_a_type_error():
    with pytest.raises(TypeError, match="'tools'"):
        completion_call("Hi", {"tools": []})


def test_interleaved_parts_add_up_to_a_turn_that_can_be_sent_back():
    parts = [
        {"index": 1, "reasoning_content": "Hm", "tool_calls": [{"id": "x", "name": "f"}]},
        {"index": 0, "text": "No", "finish_reason": wire.FINISH_REASON_STOP},
        {"index": 1, "tool_calls": [{"arguments": '{"a"'}]},
        {"index": 1, "tool_calls": [{"arguments": ": 1}"}, {"index": 1, "id": "y", "name": "g"}]},
        {"index": 1, "finish_reason": wire.FINISH_REASON_TOOL_CALLS, "usage": {}},
    ]
    responses = (wire.GenerateResponse(**part) for part in parts)
    plain, calling = Stream(responses, lambda: None).result().choices
    assert plain.message == {"role": "assistant", "content": "No"}
    assert calling.finish_reason == "tool_calls"
    assert calling.tool_calls[0] == ToolCall(index=0, id="x", name="f", arguments='{"a": 1}')
    [turn] = chat_call([calling.message], {}).request.chat.messages
    assert turn.reasoning_content == "Hm"
    sent = [(call.id, call.name, call.arguments) for call in turn.tool_calls]
    assert sent == [("x", "f", '{"a": 1}'), ("y", "g", "")]


def test_a_reply_that_breaks_off_is_an_error():
    stream = Stream(iter([wire.GenerateResponse(text="Half", token_ids=[5])]), lambda: None)
    assert next(stream).text == "Half"
    with pytest.raises(UnavailableError, match="broke off"):
        stream.result()
    assert [event.kind for event in stream.events] == ["submitted", "first_token", "failed"]
