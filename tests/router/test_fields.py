"""Every field of OpenAI's, vLLM's and SGLang's requests is honoured, refused, or a mere hint."""

import dataclasses
import json
from typing import get_type_hints

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from splitserve.common.base.errors import InvalidRequestError
from splitserve.common.wire.messages import read_sampling
from splitserve.router.api.openai import unsupported
from splitserve.router.api.openai.bodies import ChatBody, CompletionBody, TokenizeBody
from splitserve.router.core.errors import UnsupportedFieldError
from splitserve.router.core.settings import ServingSettings
from splitserve.router.text.served_model import ServedModel
from tests.support.asgi import post
from tests.support.scripted import ScriptedBackend

# The names in vLLM 0.36 and SGLang 1.0.
VLLM = """
    model frequency_penalty presence_penalty logit_bias logprobs max_tokens n seed stop stream echo
    stream_options temperature top_p user use_beam_search top_k min_p repetition_penalty priority
    watermarking length_penalty stop_token_ids include_stop_str_in_output ignore_eos min_tokens
    skip_special_tokens spaces_between_special_tokens truncate_prompt_tokens truncation_side
    prompt_logprobs logprob_token_ids allowed_token_ids bad_words add_special_tokens response_format
    structured_outputs request_id session_id return_tokens_as_token_ids return_token_ids mm_payload
    return_weight_versions routed_experts_prompt_start return_token_offsets return_mm_kwargs
    cache_salt kv_transfer_params ec_transfer_params vllm_xargs repetition_detection stream_interval
    thinking_token_budget logprobs_mode
"""
SGLANG = """
    bootstrap_host bootstrap_port bootstrap_room routed_dp_rank disagg_prefill_dp_rank regex ebnf
    return_hidden_states return_routed_experts routed_experts_start_len return_cached_tokens_details
    return_spec_tokens_details json_schema stop_regex no_stop_trim lora_path session_params rid
    custom_params custom_logit_processor watermark images_config mm_processor_kwargs extra_key
    max_new_tokens min_new_tokens sampling_seed beam_width structural_tag
"""
IN_COMPLETIONS = "prompt suffix prompt_embeds best_of custom_labels"
IN_CHAT_PROMPTS = """
    messages tools tool_choice reasoning_effort reasoning thinking add_generation_prompt documents
    continue_final_message chat_template chat_template_kwargs media_io_kwargs task input_ids
    doc_split_options max_dynamic_patch min_dynamic_patch use_audio_in_video video_config
"""
IN_CHATS = """
    include_reasoning separate_reasoning stream_reasoning return_prompt_text return_prompt_token_ids
    return_meta_info return_input_ids_in_sglext return_output_ids_in_sglext return_sampling_mask
    sampling_logprobs_mode return_flat_raw_output_top_logprobs return_flat_raw_top_logprobs_b64
    return_flat_raw_sampling_mask return_flat_raw_sampling_mask_b64
"""
HINTS = """
    user safety_identifier metadata store service_tier prediction request_id rid session_id
    prompt_cache_key prompt_cache_options prompt_cache_retention custom_labels stream_interval
    routed_dp_rank disagg_prefill_dp_rank spaces_between_special_tokens
"""
# Each only adjusts something that is refused.
IDLE = """
    truncation_side mm_payload return_mm_kwargs
    return_flat_raw_top_logprobs_b64 return_flat_raw_sampling_mask_b64 media_io_kwargs video_config
    use_audio_in_video
"""
FIELDS = {
    CompletionBody: [
        *get_type_hints(completion_create_params.CompletionCreateParamsStreaming),
        *f"{VLLM} {SGLANG} {IN_COMPLETIONS}".split(),
    ],
    ChatBody: [
        *get_type_hints(chat_create_params.CompletionCreateParamsStreaming),
        *f"{VLLM} {SGLANG} {IN_CHAT_PROMPTS} {IN_CHATS}".split(),
    ],
    TokenizeBody: f"{IN_CHAT_PROMPTS} prompt add_special_tokens return_token_strs".split(),
}
HELLO = [{"role": "user", "content": "hello"}]
BODIES = {
    CompletionBody: {"prompt": "hello"},
    ChatBody: {"messages": HELLO},
    TokenizeBody: {"messages": HELLO},
}

_TURNS = "{% for m in messages %}{{ m.content }}{% endfor %}"
TEMPLATES = {
    "plain": _TURNS,
    "switched": _TURNS + "{{ '<think></think>' if enable_thinking is false }}",
    "off by default": _TURNS + "{{ '<think>' if thinking else '</think>' }}",
    "always": _TURNS + "<think>",
    "prints any": _TURNS + "{{ reasoning_effort | default('medium') }}<think>",
    "names its default": _TURNS + "{{ 'High' if reasoning_effort == 'high' else 'Max' }}",
    "two above": _TURNS + "{{ {'high': 'H', 'max': 'M'}.get(reasoning_effort, '') }}",
    "one below": _TURNS + "{{ 'L' if low_effort }}",
    "only a level": _TURNS + "{% set e = reasoning_effort or 'none' %}"
    "{{ e if e in ['none', 'high'] else raise_exception('no') }}",
}


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    def load(name):
        (path := tmp_path_factory.mktemp("template") / "t.jinja").write_text(TEMPLATES[name])
        model = ServedModel.load(ServingSettings(model=str(tiny), chat_template=path))
        return dataclasses.replace(model, thinks=name != "plain")

    return {name: load(name) for name in TEMPLATES}


def read(schema, model, /, **fields):
    body = schema.parse(json.dumps(BODIES[schema] | fields).encode()).for_model(model)
    return body.given() if schema is TokenizeBody else body.request()


@pytest.mark.parametrize("schema", FIELDS)
def test_only_hints_are_ignored(models, schema):
    def is_noticed(field):
        try:
            read(schema, models["always"], **{field: [{"nonsense": 1}]})
        except InvalidRequestError as error:
            return error.field == field
        return False

    ignored = {field for field in FIELDS[schema] if not is_noticed(field)}
    assert ignored == set(FIELDS[schema]) & set(f"{HINTS} {IDLE}".split())


@pytest.mark.parametrize(
    ("schema", "within", "table"),
    [
        (CompletionBody, None, unsupported.OF_COMPLETIONS),
        (ChatBody, None, unsupported.OF_CHATS | unsupported.OF_THINKING_MODELS),
        (TokenizeBody, None, unsupported.OF_PROMPTS),
        (ChatBody, "stream_options", unsupported.OF_STREAM_OPTIONS),
        (ChatBody, "structured_outputs", unsupported.OF_STRUCTURED_OUTPUTS),
        (ChatBody, "reasoning", unsupported.OF_THINKING_OPTIONS),
    ],
)
def test_an_unsupported_field_is_refused_by_name_unless_it_asks_for_nothing(
    models, schema, within, table
):
    def given(name, value):
        fields = {within: {name: value}} if within else {name: value}
        return read(schema, models["always"], **fields)

    for name, (_, neutral) in table.items():
        with pytest.raises(UnsupportedFieldError, match=name) as raised:
            given(name, "something")
        assert raised.value.field == (within or name)
        for value in [None, *neutral]:
            assert given(name, value) == read(schema, models["always"]), name


def test_the_peers_defaults_and_hints_are_accepted(models):
    fields = {
        "watermarking": False, "return_hidden_states": False, "lora_path": None, "store": True,
        "thinking_token_budget": -1, "no_stop_trim": False,
        "prediction": {"type": "content", "content": "a"}, "include_reasoning": False,
        "stream_options": {"include_obfuscation": False, "include_internal_content": False},
        "structured_outputs": {"json": None, "disable_any_whitespace": False},
    }  # fmt: skip
    assert read(ChatBody, models["plain"], **fields) == read(ChatBody, models["plain"])


SCHEMA = {"type": "integer"}


@pytest.mark.parametrize("schema", [CompletionBody, ChatBody])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"max_new_tokens": 3}, {"max_tokens": 3}),
        ({"min_new_tokens": 3, "min_tokens": None}, {"min_tokens": 3}),
        ({"sampling_seed": 0}, {"seed": 0}),
        ({"no_stop_trim": True}, {"include_stop_str_in_output": True}),
        ({"extra_key": "a"}, {"cache_salt": "a"}),
        ({"regex": "a+"}, {"guided_regex": "a+"}),
        ({"ebnf": 'root ::= "a"'}, {"guided_grammar": 'root ::= "a"'}),
        ({"json_schema": json.dumps(SCHEMA)}, {"guided_json": SCHEMA}),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, {"guided_json": SCHEMA}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"guided_json": SCHEMA}),
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_another_spelling_makes_the_same_request(models, schema, theirs, ours):
    asked, wanted = (read(schema, models["plain"], **fields) for fields in (theirs, ours))
    if wanted.structured_output:
        form = dataclasses.replace(wanted.structured_output, field=next(iter(theirs)))
        wanted = dataclasses.replace(wanted, structured_output=form)
    assert asked == wanted != read(schema, models["plain"])


@pytest.mark.parametrize(
    "fields",
    [
        {"min_new_tokens": 1, "min_tokens": 2},
        {"regex": "a", "guided_regex": "b"},
        {"response_format": {"type": "text", "json_schema": {"schema": SCHEMA}}},
        {"response_format": {"type": "structural_tag", "format": {}}},
        {"reasoning_effort": "high", "thinking": {"type": "disabled"}},
    ],
)
def test_fields_that_cannot_both_hold_are_refused(models, fields):
    with pytest.raises(InvalidRequestError) as raised:
        read(ChatBody, models["switched"], **fields)
    assert raised.value.field == next(iter(fields))


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("template", "fields", "end"),
    [
        ("plain", {"reasoning_effort": "none"}, ""),
        ("plain", {"reasoning_effort": "high"}, ""),
        ("switched", {"reasoning_effort": "none"}, "<think></think>"),
        ("switched", {"thinking": {"type": "disabled"}}, "<think></think>"),
        ("switched", {"reasoning": {"enabled": False}}, "<think></think>"),
        ("switched", {"reasoning_effort": "high"}, ""),
        ("off by default", {"reasoning_effort": "low"}, "<think>"),
        ("off by default", {"thinking": {"type": "enabled"}}, "<think>"),
        ("prints any", {"reasoning": {"effort": "high"}}, "high<think>"),
        ("prints any", {"reasoning_effort": "max", "thinking": {"type": "enabled"}}, "high<think>"),
        ("prints any", {"reasoning_effort": "minimal"}, "low<think>"),
        ("prints any", {"reasoning_effort": "none"}, "low<think>"),
        ("names its default", {"reasoning_effort": "low"}, "High"),
        ("names its default", {"reasoning_effort": "max"}, "Max"),
        ("names its default", {"thinking": {"type": "enabled"}}, "Max"),
        ("two above", {"reasoning_effort": "low"}, ""),
        ("two above", {"reasoning_effort": "xhigh"}, "H"),
        ("two above", {"reasoning_effort": "max"}, "M"),
        ("one below", {"reasoning_effort": "low"}, "L"),
        ("one below", {"reasoning_effort": "high"}, ""),
        ("one below", {"reasoning_effort": "low", "chat_template_kwargs": {"low_effort": 0}}, ""),
        ("only a level", {"reasoning_effort": "low"}, "high"),
        ("only a level", {"thinking": {"type": "enabled"}}, "high"),
        ("only a level", {"reasoning_effort": "none"}, "none"),
    ],
)
async def test_an_effort_gets_the_templates_nearest_level(models, template, fields, end):
    backend = ScriptedBackend(model := models[template], "a")
    await post(backend, "/v1/chat/completions", messages=HELLO, **fields)
    tokenized = (await post(backend, "/tokenize", messages=HELLO, **fields)).json()
    assert model.tokenizer.decode(backend.dispatches[0].prompt) == "hello" + end
    assert tokenized["tokens"] == backend.dispatches[0].prompt


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("template", "fields", "tokens"),
    [
        ("always", {"reasoning_effort": "none"}, 0),
        ("always", {"thinking_token_budget": 7}, 7),
        ("always", {"thinking_token_budget": -1}, None),
        ("always", {"thinking": {"type": "enabled", "budget_tokens": 5}}, 5),
        ("always", {"reasoning": {"max_tokens": 5}}, 5),
        ("switched", {"reasoning_effort": "none"}, None),
        ("plain", {"thinking_token_budget": 7}, None),
    ],
)
async def test_a_budget_reaches_the_worker_if_the_reply_can_think(models, template, fields, tokens):
    backend = ScriptedBackend(models[template], "a")
    await post(backend, "/v1/chat/completions", messages=HELLO, **fields)
    budget = read_sampling(backend.dispatches[0].message()).thinking_budget
    assert budget == backend.dispatches[0].params.thinking_budget
    assert (budget and budget.tokens) == tokens


@pytest.mark.anyio
@pytest.mark.parametrize(("skip", "text"), [(None, "a</s>"), (True, "a")])
async def test_detokenize_skips_special_tokens_if_asked(models, skip, text):
    backend = ScriptedBackend(model := models["plain"])
    tokens = model.tokenizer.encode("a</s>", False)
    reply = await post(backend, "/detokenize", tokens=tokens, skip_special_tokens=skip)
    assert reply.json() == {"prompt": text}
