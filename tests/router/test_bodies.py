import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.common.base.errors import InvalidRequestError
from splitserve.common.sampling.params import Limits
from splitserve.common.wire.messages import read_sampling
from splitserve.router.api.openai.bodies import ChatBody, CompletionBody
from splitserve.router.core import json_input
from splitserve.router.core.errors import TooLargeError
from splitserve.router.core.settings import FrontendSettings
from splitserve.router.pipeline.dispatch_request import DispatchRequest
from splitserve.router.pipeline.preparation import prepare
from splitserve.router.pipeline.router import Router
from splitserve.router.text.served_model import ServedModel
from tests.support.asgi import client_of
from tests.support.scripted import ScriptedBackend
from tests.support.strategies import JSON_VALUES

VALID = {
    CompletionBody: {"prompt": "hi"},
    ChatBody: {"messages": [{"role": "user", "content": "hi"}]},
}


@pytest.fixture(scope="module")
def model(tiny):
    return ServedModel.load(FrontendSettings(model=str(tiny)))


def parse(schema, **fields):
    return schema.parse(json.dumps(VALID[schema] | fields).encode()).request()


@settings(max_examples=600)
@given(schema=st.sampled_from(list(VALID)), data=st.data(), value=JSON_VALUES | st.integers())
def test_any_value_is_refused_by_name_or_fit_to_send_to_a_worker(model, schema, data, value):
    field = data.draw(st.sampled_from(list(schema.model_fields)))
    try:
        prompts = prepare(parse(schema, **{field: value}), model, Limits(331, 100, 100)).prompts
    except InvalidRequestError as error:
        refusal = str(error)
    else:
        for prompt in prompts:
            message = DispatchRequest("", prompt.tokens, prompt.params).message()
            assert read_sampling(message) == prompt.params
        return
    field = schema.synonyms.get(field, field) if field not in refusal else field
    assert field.replace("completion_", "") in refusal.replace("completion_", "")


@pytest.mark.parametrize("schema", VALID)
def test_null_means_unset(schema):
    optional = {name: None for name in schema.model_fields if name not in VALID[schema]}
    assert parse(schema, **optional, suffix=None, audio=None) == parse(schema)


def test_neutral_values_of_unsupported_parameters_and_unknown_ones_pass():
    extras = {"best_of": 1, "suffix": "", "length_penalty": 1.0, "tools": [], "user": "x"}
    assert parse(CompletionBody, **extras) == parse(CompletionBody)


@pytest.mark.parametrize("schema", VALID)
@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_either_name_limits_the_reply_and_a_whole_float_is_an_integer(schema, field):
    assert repr(parse(schema, **{field: 8.0}).sampling["max_tokens"]) == "8"


def test_content_parts_are_joined():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    request = parse(ChatBody, messages=[{"role": "user", "content": parts, "name": "n"}])
    assert request.input.messages == [{"role": "user", "content": "a\nb", "name": "n"}]


@pytest.mark.parametrize(("given", "read"), [(["a"], "a"), ([[1, 2]], [1, 2]), ([1], [1])])
def test_a_batch_of_one_prompt_is_that_prompt(given, read):
    assert parse(CompletionBody, prompt=given).input == read


def tools(*names, **function):
    return [{"type": "function", "function": {"name": name, **function}} for name in names]


def said(**message):
    return [{"role": "assistant", **message}]


JSON_MODE = {"response_format": {"type": "json_object"}}


@pytest.mark.parametrize(
    ("schema", "field", "value", "beside", "cause"),
    [
        (CompletionBody, "prompt", ["a"] * 2049, {}, "2048"),
        (CompletionBody, "prompt", ["a", 1], {}, "valid"),
        (CompletionBody, "n", 3, {"prompt": ["a"] * 2048}, "4096"),
        (CompletionBody, "stop", ["a"] * 65, {}, "64"),
        (CompletionBody, "logit_bias", dict.fromkeys(map(str, range(4097)), 1), {}, "4096"),
        (CompletionBody, "logit_bias", {"331": 1}, {}, "vocabulary"),
        (CompletionBody, "max_tokens", 0, {}, "1 or more"),
        (CompletionBody, "min_tokens", 17, {}, "max_tokens"),
        (CompletionBody, "guided_regex", "a" * (2**18 + 1), {}, "bytes"),
        (CompletionBody, "guided_choice", [], {}, "a string"),
        (CompletionBody, "guided_json", '{"const": "\\ud800"}', {}, "not valid JSON"),
        (CompletionBody, "guided_regex", "a", JSON_MODE, "one form"),
        (CompletionBody, "structured_outputs", {"schema": {}}, {}, "set one of"),
        (CompletionBody, "structured_outputs", {"whitespace_pattern": " "}, {}, "not supported"),
        (CompletionBody, "ignore_eos", True, JSON_MODE, "response_format"),
        (CompletionBody, "min_tokens", 1, JSON_MODE, "response_format"),
        (CompletionBody, "tools", tools("f"), {}, "not supported"),
        (ChatBody, "echo", True, {}, "not supported"),
        (ChatBody, "response_format", {"type": "json_schema"}, {}, "json_schema"),
        (ChatBody, "tools", tools("f"), {}, "--tool-format"),
        (ChatBody, "tools", tools("f", "f"), {}, "of its own"),
        (ChatBody, "tools", tools('f"'), {}, "letters"),
        (ChatBody, "tools", tools(*map(str, range(513))), {}, "512"),
        (ChatBody, "tools", tools("f", parameters={"type": "string"}), {}, "object"),
        (ChatBody, "tool_choice", "required", {}, "not in tools"),
        (ChatBody, "tool_choice", tools("g")[0], {"tools": tools("f")}, "not in tools"),
        (ChatBody, "messages", said(tool_calls=[{"type": "custom"}]), {}, "needs custom"),
        (ChatBody, "tools", [{"type": "web_search"}], {}, "'function' or 'custom'"),
        (ChatBody, "thinking_token_budget", -2, {}, "-1"),
        (CompletionBody, "allowed_token_ids", [], {}, "empty"),
        (CompletionBody, "allowed_token_ids", [2**70], {}, "vocabulary"),
        (CompletionBody, "bad_words", [""], {}, "1 to 256"),
        (CompletionBody, "bad_words", ["a"] * 1025, {}, "1024"),
        (ChatBody, "messages", said(content=[{"type": "image_url"}]), {}, "without its image_url"),
        (ChatBody, "chat_template_kwargs", {"messages": []}, {}, "in the request"),
        (ChatBody, "continue_final_message", True, {"add_generation_prompt": True}, "excludes"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field_and_the_cause(model, schema, field, value, beside, cause):
    with pytest.raises(InvalidRequestError, match=cause) as raised:
        prepare(parse(schema, **{field: value}, **beside), model, Limits(331, 400, 400))
    assert raised.value.field == field


def count_nodes(value):
    if isinstance(value, dict):
        return 1 + sum(1 + count_nodes(member) for member in value.values())
    return 1 + sum(map(count_nodes, value)) if isinstance(value, list) else isinstance(value, str)


@given(value=st.tuples(JSON_VALUES, st.lists(st.text('\\"[{,'))).map(list), step=st.integers(1, 5))
def test_values_are_counted_exactly_however_the_body_is_cut(value, step):
    def count(limit):
        data, counter = json.dumps(value).encode(), json_input.ValueCounter()
        with mock.patch.object(json_input, "MAX_NODES", limit):
            for start in range(0, len(data), step):
                counter.feed(data[start : start + step])

    count(count_nodes(value))
    with pytest.raises(TooLargeError):
        count(count_nodes(value) - 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
@pytest.mark.anyio
async def test_values_are_limited_in_every_encoding(model, monkeypatch, encoding):
    monkeypatch.setattr(json_input, "MAX_NODES", 20)
    async with client_of(Router([ScriptedBackend(model, "a")], 8)) as client:
        for lists, status in ((2, 200), (30, 413)):
            body = json.dumps({"prompt": '"', "user": [[]] * lists}).encode(encoding)
            assert (await client.post("/v1/completions", content=body)).status_code == status
