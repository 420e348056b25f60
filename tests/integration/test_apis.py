"""What HTTP and gRPC clients see."""

import json
import math
import subprocess
import unicodedata

import grpc
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from splitserve.protos.v1.inference_pb2 import FINISH_REASON_LENGTH, GenerateRequest
from splitserve.protos.v1.inference_pb2_grpc import InferenceStub
from tests.support.checkpoints import CONTEXT, VOCAB_SIZE
from tests.support.processes import COMMAND, TINY_POOL_TOKENS, channel_to

# The package marks the completions route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MESSAGES = [{"role": "user", "content": "the quick brown fox"}]
OPTIONS = {"model": "tiny", "seed": 5, "max_tokens": 60, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def client(stack):
    with openai.OpenAI(base_url=f"{stack.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def channel(stack):
    with grpc.insecure_channel(stack.grpc) as channel:
        yield channel


def test_a_streamed_completion_equals_the_whole_one(client):
    options = {"prompt": "the lazy dog", "logprobs": 2, **OPTIONS}
    whole = client.completions.create(**options)
    *chunks, last = client.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    parts, [choice] = [chunk.choices[0] for chunk in chunks], whole.choices
    assert "".join(part.text for part in parts) == choice.text
    for field in ("tokens", "token_logprobs", "top_logprobs", "text_offset"):
        streamed = [value for part in parts for value in getattr(part.logprobs, field)]
        assert streamed == getattr(choice.logprobs, field)
        assert len(streamed) == 60
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.prompt_tokens + 60)
    assert last.splitserve["transport"] == "nixl"


def test_a_streamed_chat_equals_the_whole_one(client):
    options = {"messages": MESSAGES, "logprobs": True, "top_logprobs": 3, **OPTIONS}
    [choice] = client.chat.completions.create(**options).choices
    chunks = list(client.chat.completions.create(**options, stream=True))
    parts = [chunk.choices[0] for chunk in chunks]
    assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
    assert "".join(part.delta.content for part in parts) == choice.message.content
    assert [entry for part in parts for entry in part.logprobs.content] == choice.logprobs.content
    assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {3}
    assert len({chunk.id for chunk in chunks}) == 1
    assert chunks[-1].splitserve["decode_worker"].startswith("decode-")


def test_grpc_gives_what_http_gives(stack, channel):
    sampling = {"seed": 5, "max_tokens": 30, "ignore_eos": True, "top_k": 40, "temperature": 0.9}
    body = {"messages": MESSAGES, "return_token_ids": True, **sampling}
    [choice] = stack.http.post("/v1/chat/completions", json=body).json()["choices"]
    request = GenerateRequest(chat={"messages": MESSAGES}, sampling=sampling)
    stream = list(InferenceStub(channel).Generate(request))
    assert [token for message in stream for token in message.token_ids] == choice["token_ids"]
    assert "".join(message.text for message in stream) == choice["message"]["content"]
    assert [m.finish_reason for m in stream] == [0] * (len(stream) - 1) + [FINISH_REASON_LENGTH]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_cuts_the_text_and_ends_the_work(stack, client, stream):
    text = client.completions.create(prompt="the", **OPTIONS).choices[0].text
    stop = text[20:24]
    reply = client.completions.create(prompt="the", stop=[stop], stream=stream, **OPTIONS)
    parts = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert "".join(part.text for part in parts) == text[: text.index(stop)]
    assert parts[-1].finish_reason == "stop"
    stack.wait_until_nothing_is_held()


def test_a_stop_token_ends_the_reply_even_as_its_first_token(stack):
    tokens = stack.complete("the dog", max_tokens=8)["choices"][0]["token_ids"]
    [choice] = stack.complete("the dog", max_tokens=8, stop_token_ids=tokens[:1])["choices"]
    assert (choice["token_ids"], choice["text"], choice["finish_reason"]) == (
        tokens[:1],
        "",
        "stop",
    )


def test_requests_without_a_seed_differ(stack):
    replies = [stack.complete("the", temperature=1, max_tokens=20) for _ in range(2)]
    assert replies[0]["choices"] != replies[1]["choices"]


def test_a_chat_without_max_tokens_may_fill_the_pool(stack):
    body = {"messages": MESSAGES, "ignore_eos": True}
    reply = stack.http.post("/v1/chat/completions", json=body).json()
    assert reply["usage"]["total_tokens"] == TINY_POOL_TOKENS


BAD_PROMPTS = {
    "empty": ([], "empty"),
    "negative id": ([-1], "vocabulary"),
    "id past the vocabulary": ([5, VOCAB_SIZE], "vocabulary"),
    "longer than the pool": ([5] * (TINY_POOL_TOKENS + 1), "KV pool"),
    "longer than the context": ([5] * (CONTEXT + 1), str(CONTEXT + 1)),
}
BAD_SAMPLING = [
    ("temperature", math.nan),
    ("temperature", math.inf),
    ("temperature", -1),
    ("top_p", math.nan),
    ("top_p", 0),
    ("top_k", -2),
    ("max_tokens", -1),
    ("max_tokens", 0),
    ("max_tokens", TINY_POOL_TOKENS),
    ("logprobs", 129),
    ("stop_token_ids", [VOCAB_SIZE]),
]
BAD_HTTP_ONLY = [
    ("prompt", ""),
    ("prompt", "x" * 200_000),
    ("prompt", [2**70]),
    ("prompt", [1.5]),
    ("prompt", [True]),
    ("prompt", ["a", []]),
    ("prompt", None),
    ("temperature", "hot"),
    ("seed", 2**64),
    ("stop", [""]),
    ("cache_salt", ""),
    ("cache_salt", 7),
    ("priority", 2**31),
    ("priority", 0.5),
    ("timeout", 0),
    ("timeout", math.nan),
    ("timeout", 1e9),
    ("n", 0),
    ("n", 129),
    ("logit_bias", {"five": 100}),
    ("best_of", 2),
    ("suffix", "."),
]


def assert_refused(stack, route, body, field):
    response = stack.http.post(route, content=json.dumps(body))
    assert response.status_code == 400
    assert response.json()["error"]["param"] == field
    assert response.json()["error"]["message"].startswith(field)
    assert stack.complete("fine", max_tokens=1)["usage"]["completion_tokens"] == 1


def grpc_error(channel, **fields):
    with pytest.raises(grpc.RpcError) as raised:
        list(InferenceStub(channel).Generate(GenerateRequest(**fields)))
    return raised.value.code(), raised.value.details()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("case", BAD_PROMPTS)
def test_a_bad_prompt_is_refused(stack, channel, case, stream):
    prompt, cause = BAD_PROMPTS[case]
    assert_refused(stack, "/v1/completions", {"prompt": prompt, "stream": stream}, "prompt")
    code, details = grpc_error(channel, prompt_token_ids={"ids": prompt})
    assert code == grpc.StatusCode.INVALID_ARGUMENT
    assert details.startswith("prompt")
    assert cause in details


@pytest.mark.parametrize(("field", "value"), BAD_SAMPLING)
def test_a_bad_parameter_is_refused(stack, channel, field, value):
    assert_refused(stack, "/v1/completions", {"prompt": "a", field: value}, field)
    code, details = grpc_error(channel, prompt="a", sampling={field: value})
    assert (code, details.partition(":")[0]) == (grpc.StatusCode.INVALID_ARGUMENT, field)


@pytest.mark.parametrize(("field", "value"), BAD_HTTP_ONLY, ids=lambda value: str(value)[:16])
def test_a_bad_json_value_is_refused(stack, field, value):
    assert_refused(stack, "/v1/completions", {"prompt": "a", field: value}, field)


def test_a_cache_salt_has_a_longest_length(stack, channel):
    assert stack.complete("a", max_tokens=1, cache_salt="é" * 256)["usage"]["total_tokens"] == 3
    assert_refused(stack, "/v1/completions", {"prompt": "a", "cache_salt": "s" * 257}, "cache_salt")
    code, details = grpc_error(channel, prompt="a", cache_salt="s" * 257)
    assert (code, details.partition(":")[0]) == (grpc.StatusCode.INVALID_ARGUMENT, "cache_salt")


@pytest.mark.parametrize(
    "messages",
    [
        [],
        [{"content": "no role"}],
        [{"role": "robot", "content": "the template raises"}],
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}],
    ],
)
def test_bad_messages_are_refused(stack, messages):
    assert_refused(stack, "/v1/chat/completions", {"messages": messages}, "messages")


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b"", 400),
        (b"[1]", 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b"\xff", 400),
        (b" " * 2**26, 413),
    ],
    ids=["empty", "array", "lone surrogate", "not UTF-8", "huge"],
)
def test_a_bad_body_gets_an_openai_error(stack, content, status):
    response = stack.http.post("/v1/completions", content=content)
    code = {400: "invalid_value", 413: "request_too_large"}[status]
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)


def test_an_unknown_model_is_told_the_served_name(client, channel):
    with pytest.raises(openai.NotFoundError, match="tiny"):
        client.completions.create(model="other", prompt="a")
    assert grpc_error(channel, model="other" * 10_000, prompt="a")[0] == grpc.StatusCode.NOT_FOUND
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert client.models.retrieve("tiny").id == "tiny"


def test_health_and_workers(stack):
    assert stack.http.get("/health").status_code == 200
    prefill, decode = stack.workers()
    assert (prefill["role"], decode["role"]) == ("prefill", "decode")
    assert len({*prefill["pids"], *decode["pids"], stack.process.popen.pid}) == 3
    assert decode["blocks_total"] == TINY_POOL_TOKENS // 16
    assert decode["numerics"].startswith("native-")


def test_every_service_has_standard_health_and_reflection(stack):
    prefill, decode = (worker["address"] for worker in stack.workers())
    for address, name in [(stack.grpc, "Inference"), (prefill, "Prefill"), (decode, "Decode")]:
        service = f"splitserve.v1.{name}"
        with channel_to(address) as channel:
            for asked in ("", service):
                request = health_pb2.HealthCheckRequest(service=asked)
                response = health_pb2_grpc.HealthStub(channel).Check(request)
                assert response.status == response.SERVING
            database = ProtoReflectionDescriptorDatabase(channel)
            assert service in database.get_services()
            assert database.FindFileContainingSymbol(service).service[0].name == name


def test_the_terminal_chat_keeps_and_clears_its_history(stack):
    def reply(messages):
        body = {"messages": messages, "temperature": 0, "max_tokens": 12}
        return stack.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]

    def user(text):
        return {"role": "user", "content": text}

    first = reply([user("the")])
    expected = [first, reply([user("the"), first, user("dog")]), reply([user("dog")])]
    command = [*COMMAND, "chat", "--url", stack.url, "--temperature", "0", "--max-tokens", "12"]
    typed = b"the\n\ndog\n/clear\ndog\n"
    output = subprocess.run(command, input=typed, capture_output=True, check=True).stdout.decode()
    text = "".join(message["content"] + "\n" for message in expected)
    assert output == "".join(c for c in text if unicodedata.category(c) != "Cc" or c in "\n\t")


def test_no_character_of_a_text_can_split_a_streamed_event(stack):
    text = "a\x85b\u2028c\u2029d\x0b\x0c\x1c\r\ne"
    with stack.stream(text, echo=True, max_tokens=1) as response:
        *events, _ = (line.removeprefix("data: ") for line in response.iter_lines() if line)
    assert "".join(json.loads(event)["choices"][0]["text"] for event in events).startswith(text)
