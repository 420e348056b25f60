"""Both APIs in this process, over a back end whose tokens are dictated."""

import asyncio
import contextlib
import dataclasses
import json
import threading
from functools import partial

import grpc
import pytest

from splitserve.common.base.errors import UnavailableError
from splitserve.common.rpc.channels import grpc_server
from splitserve.protos.v1.inference_pb2 import GenerateRequest
from splitserve.protos.v1.inference_pb2_grpc import InferenceStub
from splitserve.router.api import grpc as grpc_api
from splitserve.router.api.grpc import InferenceService
from splitserve.router.core.callers import Callers
from splitserve.router.core.request import PromptBatch, Request
from splitserve.router.core.settings import FrontendSettings
from splitserve.router.grammar import checker
from splitserve.router.http import generation
from splitserve.router.pipeline import parse_queues
from splitserve.router.pipeline.router import Router
from tests.support.asgi import app_of, post
from tests.support.scripted import ScriptedBackend, family_model
from tests.support.services import soon

pytestmark = pytest.mark.anyio

HELLO = [{"role": "user", "content": "hello"}]
TOOLS = [{"type": "function", "function": {"name": "get"}}]
CALL = '<tool_call>\n{"name": "get", "arguments": {"a": "é"}}\n</tool_call>'


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return family_model(tiny, tmp_path_factory.mktemp("hermes") / "m", "hermes")


async def chat(backend, **body):
    return (await post(backend, "/v1/chat/completions", messages=HELLO, **body)).json()


@contextlib.asynccontextmanager
async def grpc_stub(backend):
    service = InferenceService(Router([backend], 8), Callers(FrontendSettings(model="m")))
    async with (
        grpc_server("127.0.0.1", 0, [service]) as server,
        grpc.aio.insecure_channel(f"127.0.0.1:{server.port}") as channel,
    ):
        yield InferenceStub(channel)


@pytest.mark.parametrize("step", [1, 1000])
@pytest.mark.parametrize(("parallel", "count"), [(True, 2), (False, 1)])
async def test_thinking_text_and_calls_are_told_apart(model, step, parallel, count):
    text = f"<think>Hm.</think>\n\nWait<s>.\n{CALL}\n{CALL}"
    backend = ScriptedBackend(model, text, tokens_per_message=step)
    [choice] = (await chat(backend, tools=TOOLS, parallel_tool_calls=parallel))["choices"]
    message, function = choice["message"], {"name": "get", "arguments": '{"a": "é"}'}
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Wait.")
    assert [call["function"] for call in message["tool_calls"]] == [function] * count
    assert len({call["id"] for call in message["tool_calls"]}) == count
    assert (choice["finish_reason"], backend.open) == ("tool_calls", 0)


async def test_with_tool_choice_none_a_call_is_text(model):
    options = {"tools": TOOLS, "tool_choice": "none", "skip_special_tokens": False}
    [choice] = (await chat(ScriptedBackend(model, CALL), **options))["choices"]
    assert choice["message"] == {"role": "assistant", "content": CALL}


async def test_earlier_calls_reach_the_template_as_objects_over_both_apis(model):
    backend, call = ScriptedBackend(model, "ok"), {"name": "get", "arguments": '{"a": "é"}'}
    turn = {"role": "assistant", "content": None}
    messages = [*HELLO, turn | {"tool_calls": [{"id": "1", "function": call}]}]
    await post(backend, "/v1/chat/completions", messages=messages, tools=TOOLS)
    async with grpc_stub(backend) as stub:
        turns = {"messages": [*HELLO, turn | {"tool_calls": [call]}], "tools": [{"name": "get"}]}
        [_ async for _ in stub.Generate(GenerateRequest(chat=turns))]
    over_http, over_grpc = (
        model.tokenizer.decode(dispatch.prompt) for dispatch in backend.dispatches
    )
    assert CALL in over_http
    assert over_grpc == over_http


@pytest.mark.parametrize("step", [1, 1000])
async def test_a_stop_string_ends_its_own_choice_only_and_not_within_min_tokens(model, step):
    backend = ScriptedBackend(model, "1.2.3" + "4" * 200, "5678", tokens_per_message=step)
    reply = (await post(backend, prompt="a", n=2, stop=".", min_tokens=2)).json()
    assert [choice["text"] for choice in reply["choices"]] == ["1.2", "5678"]
    assert reply["usage"]["completion_tokens"] == 4 + 5
    assert backend.sent <= 4 + 5


async def test_echo_places_each_token_in_the_text(model):
    reply = await post(ScriptedBackend(model, "é!"), prompt="the</s> the", echo=True, logprobs=1)
    [choice] = reply.json()["choices"]
    scores = choice["logprobs"]
    assert choice["text"] == "the</s> theé!"
    assert list(zip(scores["tokens"], scores["text_offset"], strict=True)) == [
        ("<s>", 0), ("the", 0), ("</s>", 3), (" the", 7),
        ("bytes:\\xc3", 11), ("bytes:\\xa9", 11), ("!", 12), ("</s>", 13),
    ]  # fmt: skip
    assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
    assert scores["token_logprobs"][2] == -2  # the script's score for a token is minus its id


async def test_a_batch_waits_for_its_reader_and_closes_every_order(model):
    backend = ScriptedBackend(model, None)
    stream = Router([backend], 1).generate(Request(None, PromptBatch([[5]] * 200)))
    async with contextlib.aclosing(stream):
        await anext(stream)
        for _ in range(1000):
            await asyncio.sleep(0)
        assert backend.open == 64
        assert backend.sent <= 2 * 64 + 1
    assert backend.open == 0


async def test_a_batch_larger_than_its_window_keeps_its_order(model):
    prompts = [str(number) for number in range(100)]
    reply = await post(ScriptedBackend(model, "a", "b"), prompt=prompts, n=2, echo=True)
    texts = [choice["text"] for choice in reply.json()["choices"]]
    assert texts == [prompt + text for prompt in prompts for text in "ab"]


class WorkerLostError(UnavailableError):
    pass


@pytest.mark.parametrize("prompt", ["a", ["a", "b"]])
async def test_an_error_keeps_its_kind_and_is_never_a_finish(model, prompt):
    def failing():
        backend = ScriptedBackend(model, None)
        backend.failures[6] = WorkerLostError("lost")
        return backend

    assert (await post(failing(), prompt=prompt)).status_code == 503
    lines = (await post(failing(), prompt=prompt, stream=True)).text.split("\n\n")
    *chunks, error = (json.loads(line.removeprefix("data: ")) for line in lines[:-2])
    assert {chunk["choices"][0]["finish_reason"] for chunk in chunks} == {None}
    assert error["error"]["code"] == "service_unavailable"


async def test_no_grpc_message_exceeds_what_a_client_accepts(model):
    backend, length = ScriptedBackend(model, "a"), 25_000
    request = GenerateRequest(prompt="x" * length, echo=True, sampling={"logprobs": 20})
    async with grpc_stub(backend) as stub:
        messages = [message async for message in stub.Generate(request)]
    assert sum(message.ByteSize() for message in messages) > 2**22
    assert [t for m in messages for t in m.prompt_token_ids] == backend.dispatches[0].prompt
    assert sum(len(message.prompt_logprobs) for message in messages) == length + 1


async def test_a_grpc_client_that_stops_reading_delays_nobody_and_is_dropped(model, monkeypatch):
    monkeypatch.setattr(grpc_api, "UNREAD_SECONDS", 0.5)
    backend = ScriptedBackend(model, "a", None, tokens_per_message=64)
    async with grpc_stub(backend) as stub:
        unread = stub.Generate(GenerateRequest(prompt="a", n=2, sampling={"logprobs": 20}))
        await anext(messages := aiter(unread))
        assert [m.text async for m in stub.Generate(GenerateRequest(prompt="b"))] == ["a"]
        await soon(lambda: backend.open == 0)
        with pytest.raises(grpc.RpcError, match="unread"):
            [_ async for _ in messages]


async def test_an_http_client_that_stops_reading_is_dropped(model, monkeypatch):
    monkeypatch.setattr(generation, "UNREAD_SECONDS", 0.01)
    backend, received = ScriptedBackend(model, None), asyncio.Queue()
    received.put_nowait({"type": "http.request", "body": b'{"prompt": "a", "stream": true}'})

    async def send(message):
        if message["type"] == "http.response.body":
            await asyncio.Event().wait()

    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": []}
    await asyncio.wait_for(app_of(Router([backend], 1))(scope, received.get, send), 60)
    assert (backend.sent, backend.open) == (1, 0)


async def test_large_requests_and_slow_grammars_hold_up_only_their_like(model, monkeypatch):
    backend, release, stuck = ScriptedBackend(model, "a"), threading.Event(), []

    def trial(grammars, cpu_seconds):
        if "slow" in grammars and cpu_seconds < checker.CPU_SECONDS:
            return None
        if "slow" in grammars:
            stuck.append(grammars)
            release.wait(60)
        return {"definition": grammars}

    monkeypatch.setattr(checker, "_run_trial", trial)
    held = [
        parse_queues.off_the_loop(parse_queues.LARGE, partial(release.wait, 60)) for _ in range(8)
    ]
    held += [post(backend, prompt="a", guided_regex=f"slow{number}") for number in range(8)]
    held = [asyncio.ensure_future(work) for work in [*held, post(backend, prompt="x" * 2**16)]]
    try:
        await soon(lambda: stuck)
        assert (await post(backend, prompt="a", guided_regex="a")).status_code == 200
        assert not any(work.done() for work in held)
    finally:
        release.set()
        await asyncio.gather(*held)


async def test_a_grammar_needs_a_model_that_can_end(model):
    backend = ScriptedBackend(dataclasses.replace(model, eos_ids=frozenset()))
    error = (await chat(backend, response_format={"type": "json_object"}))["error"]
    assert (error["code"], error["param"]) == ("invalid_value", "response_format")
