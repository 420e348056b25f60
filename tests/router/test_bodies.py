import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.common.errors import InvalidRequestError
from splitserve.common.rpc.messages import sampling_from_proto, sampling_to_proto
from splitserve.common.sampling.params import Limits
from splitserve.router.openai.bodies import ChatBody, CompletionBody
from splitserve.router.preparation import prepare
from splitserve.router.served_model import ServedModel
from splitserve.router.settings import FrontendSettings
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


@settings(max_examples=1500)
@given(schema=st.sampled_from(list(VALID)), data=st.data(), value=JSON_VALUES | st.integers())
def test_any_value_is_refused_by_name_or_fit_to_send_to_a_worker(model, schema, data, value):
    field = data.draw(st.sampled_from(list(schema.model_fields)))
    try:
        prompts = prepare(parse(schema, **{field: value}), model, Limits(331, 100, 100)).prompts
    except InvalidRequestError as error:
        refusal = str(error)
    else:
        assert all(sampling_from_proto(sampling_to_proto(p.params)) == p.params for p in prompts)
        return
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
