"""`Client` and `AsyncClient` against a disaggregated stack."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Literal

import grpc
import pydantic
import pytest

import splitserve
from splitserve import AsyncClient, Client
from splitserve.common.rpc.channels import grpc_server
from splitserve.protos.v1.inference_pb2 import GenerateResponse
from splitserve.protos.v1.inference_pb2_grpc import (
    InferenceServicer,
)
from tests.support.processes import free_port

pytestmark = pytest.mark.anyio

GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 12}
QUESTION = [{"role": "user", "content": "the lazy dog"}]


class Verdict(pydantic.BaseModel, extra="forbid"):
    size: Literal["small", "large"]


@pytest.fixture(scope="module")
def client(stack):
    with Client(stack.grpc, timeout=180) as client:
        yield client


def test_a_completion_is_that_of_http_streamed_or_not(stack, client):
    prompt = list(range(200, 250))
    result = client.generate(prompt, **GREEDY, logprobs=2)
    [expected] = stack.complete(prompt, max_tokens=12, logprobs=2)["choices"]
    assert (result.text, result.token_ids) == (expected["text"], expected["token_ids"])
    logprobs = result.choices[0].logprobs
    assert [entry.logprob for entry in logprobs] == expected["logprobs"]["token_logprobs"]
    assert [(len(e.top), next(iter(e.top))) for e in logprobs] == [(2, t) for t in result.token_ids]
    assert (result.finish_reason, result.usage.completion_tokens) == ("length", 12)
    assert (result.route.transport, result.route.transferred_bytes > 0) == ("nixl", True)
    assert [event.kind for event in result.events] == ["submitted", "first_token", "finished"]
    with client.stream(prompt, **GREEDY, logprobs=2) as stream:
        assert "".join(delta.text for delta in stream) == result.text
    assert stream.result().choices == result.choices


def test_a_chat_continues_the_tokens_of_its_template(client):
    prompt = client.tokenize(QUESTION)
    assert client.detokenize(prompt) == "<s>user: the lazy dog</s>assistant:"
    assert client.tokenize("dog") == [1, *client.tokenize("dog", add_special_tokens=False)]
    expected = client.generate(prompt, **GREEDY).token_ids
    assert client.chat(QUESTION, **GREEDY).token_ids == expected
    assert client.stream_chat("the lazy dog", **GREEDY).result().token_ids == expected


def test_each_choice_has_its_own_tokens_and_the_prompts_scores(client):
    prompt = list(range(10, 150))
    options = GREEDY | {"temperature": 1, "seed": 1}
    choices = client.generate(prompt, **options, n=3, prompt_logprobs=0).choices
    assert len({tuple(choice.token_ids) for choice in choices}) == 3
    for choice in choices:
        first, *scored = choice.prompt_logprobs
        assert (first, choice.prompt_token_ids) == (None, prompt)
        assert [entry.token_id for entry in scored if entry.logprob < 0] == prompt[1:]


def test_structured_output(client):
    options = {"seed": 1, "max_tokens": 200}
    Verdict.model_validate_json(client.chat(QUESTION, json_schema=Verdict, **options).text)
    assert client.chat(QUESTION, choice=["cat", "fox"], **options).text in ("cat", "fox")
    assert client.generate("a", regex="[0-9]{5}", **options).text.isdigit()


def test_errors_have_types(stack, client):
    with pytest.raises(splitserve.InvalidRequestError, match=r"^temperature: must") as refusal:
        client.generate("a", temperature=-1)
    assert refusal.value.field == "temperature"
    with pytest.raises(splitserve.InvalidRequestError, match="too large"):
        client.tokenize("a" * 2**25)
    with Client(stack.grpc, model="other") as other, pytest.raises(splitserve.UnknownModelError):
        other.generate("a")
    with pytest.raises(splitserve.UnavailableError, match="closed"):
        other.generate("a")
    with (
        Client(f"127.0.0.1:{free_port()}") as lost,
        pytest.raises(splitserve.UnavailableError, match="gRPC port"),
    ):
        lost.generate("a")
    with pytest.raises(ValueError, match="not a URL"):
        Client(stack.url)


async def test_threads_and_tasks_get_what_one_call_gets(stack, client):
    prompts = [[token] * 20 for token in range(20, 26)]
    expected = [client.generate(prompt, **GREEDY).choices for prompt in prompts]
    with ThreadPoolExecutor(6) as pool:
        assert [
            r.choices for r in pool.map(partial(client.generate, **GREEDY), prompts)
        ] == expected
    async with AsyncClient(stack.grpc) as other:
        results = await asyncio.gather(*(other.generate(prompt, **GREEDY) for prompt in prompts))
        assert [result.choices for result in results] == expected
        text = [delta.text async for delta in other.stream_chat(QUESTION, **GREEDY)]
        assert "".join(text) == client.chat(QUESTION, **GREEDY).text
        assert await other.detokenize(await other.tokenize("fox")) == "<s>fox"
        with pytest.raises(splitserve.InvalidRequestError):
            await other.generate([-1])


class Stalling(InferenceServicer):
    """Sends one token, and then fails or waits to be cancelled."""

    def __init__(self):
        self.cancelled = asyncio.Event()

    async def Generate(self, request, context):
        yield GenerateResponse(text="Half", token_ids=[5])
        if request.prompt == "fail":
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "full")
        try:
            await asyncio.sleep(120)
        except asyncio.CancelledError:
            self.cancelled.set()
            raise


@contextlib.asynccontextmanager
async def cancelled_at_the_server():
    servicer = Stalling()
    async with grpc_server("127.0.0.1", 0, [servicer]) as server:
        yield f"127.0.0.1:{server.port}"
        await asyncio.wait_for(servicer.cancelled.wait(), 60)


async def test_leaving_a_stream_cancels_it_and_keeps_what_came():
    def read_one(client):
        with client.stream("a") as stream:
            next(stream)
        return stream.result()

    async with cancelled_at_the_server() as address:
        client = Client(address)
        blocking = await asyncio.to_thread(read_one, client)
    client.close()
    async with cancelled_at_the_server() as address:
        client = AsyncClient(address)
        async with client.stream("a") as stream:
            await anext(stream)
    await client.close()
    for result in (blocking, await stream.future):
        assert (result.text, result.finish_reason, result.usage) == ("Half", "cancelled", None)
        assert result.events[-1].kind == "cancelled"


async def test_cancelling_the_task_that_waits_cancels_the_call():
    async with cancelled_at_the_server() as address:
        client = AsyncClient(address)
        await anext(stream := client.stream("a"))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(stream.result(), 0.01)
    await client.close()
    assert [delta async for delta in stream] == []


async def test_a_late_error_a_timeout_and_closing_are_errors():
    async with cancelled_at_the_server() as address:
        client, blocking = AsyncClient(address), Client(address, timeout=0.05)
        failing, abandoned = client.stream("fail"), client.stream("a")
        assert [(await anext(stream)).text for stream in (failing, abandoned)] == ["Half"] * 2
        with pytest.raises(splitserve.OverloadedError):
            await anext(failing)
        with pytest.raises(splitserve.DeadlineError):
            await client.generate("a", timeout=0.05)
        with pytest.raises(splitserve.DeadlineError):
            await asyncio.to_thread(blocking.generate, "a")
        left_open = blocking.stream("a", timeout=60)
        await client.close()
        blocking.close()
        with pytest.raises(splitserve.UnavailableError, match="closed"):
            await abandoned.result()
        with pytest.raises(splitserve.UnavailableError):
            left_open.result()
