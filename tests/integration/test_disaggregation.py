"""The handoff changes no bit of the output and leaks no block."""

import asyncio
import contextlib
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import httpx
import pytest

from splitserve.protos.v1.inference_pb2 import GenerateRequest, SamplingParams
from splitserve.protos.v1.inference_pb2_grpc import InferenceStub
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import random_prompt
from tests.support.oracle import Oracle
from tests.support.owners import NIXL_OVER_TCP
from tests.support.processes import assert_handed_off, output_of, up

WAYS = [{}, {"temperature": 1}, {"temperature": 0.8, "top_k": 20, "top_p": 0.9}]
LENGTHS = [1, 2, 15, 16, 17, 31, 32, 33, 39, 40, 41, 64, 65, 80, 129, 300]
BLOCK_BYTES = 9216


def run_all(server, clients):
    def one(index):
        prompt = random_prompt(index, LENGTHS[index])
        return server.complete(prompt, max_tokens=100, seed=index, logprobs=2, **WAYS[index % 3])

    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(one, range(len(LENGTHS))))


@pytest.fixture(scope="module")
def aggregated_alone(tiny):
    with up(tiny, "--prefill", "0", "--kv-cache-gb", "0.01") as server:
        assert [worker["role"] for worker in server.workers()] == ["decode"]
        replies = run_all(server, clients=1)
    for reply in replies:
        route = reply["splitserve"]
        assert (route["prefill_worker"], route["transport"]) == (None, None)
        assert route["transferred_bytes"] == 0
    return list(map(output_of, replies))


def assert_same_after_handoff(replies, expected, transport="nixl"):
    for reply in replies:
        assert_handed_off(reply, transport)
    assert list(map(output_of, replies)) == expected


def test_disaggregated_is_bit_identical_alone_batched_cached_and_preempted(stack, aggregated_alone):
    assert_same_after_handoff(run_all(stack, clients=1), aggregated_alone)
    batched = run_all(stack, clients=16)
    assert_same_after_handoff(batched, aggregated_alone)
    assert sum(reply["splitserve"]["preemptions"] for reply in batched) > 0
    stack.wait_until_nothing_is_held()


@pytest.mark.parametrize(
    ("transport", "flags", "env"),
    [
        ("grpc", "--prefill 2 --decode 2 --prefill-block-size 24 --max-batch-tokens 7", {}),
        ("nixl", "--decode-block-size 64 --max-batch-tokens 50", NIXL_OVER_TCP),
    ],
)
def test_other_transports_and_block_sizes_are_bit_identical(
    tiny, aggregated_alone, transport, flags, env
):
    common = ["--disagg", "always", "--transport", transport, "--kv-cache-gb", "0.01"]
    with up(tiny, *common, *flags.split(), env=env) as server:
        cold, warm = run_all(server, clients=16), run_all(server, clients=16)
        workers = {worker["id"] for worker in server.workers()}
        server.wait_until_nothing_is_held()
    assert_same_after_handoff(cold, aggregated_alone, transport)
    assert_same_after_handoff(warm, aggregated_alone, transport)
    assert any(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in warm)
    roles = ("prefill_worker", "decode_worker")
    assert {reply["splitserve"][role] for reply in cold + warm for role in roles} == workers


def test_decode_pulls_only_the_blocks_it_lacks(stack):
    cold, warm = (stack.complete(random_prompt("repeated", 65), max_tokens=3) for _ in range(2))
    assert_same_after_handoff([warm], [output_of(cold)])
    assert [r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in (cold, warm)] == [0, 64]
    assert [r["splitserve"]["computed_prompt_tokens"] for r in (cold, warm)] == [65, 1]
    assert [r["splitserve"]["transferred_bytes"] / BLOCK_BYTES for r in (cold, warm)] == [5, 1]


def test_a_request_that_ends_at_its_first_token_leaves_nothing(stack):
    one, two = (stack.complete(random_prompt("short", 20), max_tokens=n) for n in (1, 2))
    assert_handed_off(one)
    assert one["choices"][0]["finish_reason"] == "length"
    assert one["choices"][0]["token_ids"] == two["choices"][0]["token_ids"][:1]
    assert two["usage"]["completion_tokens"] == 2
    stack.wait_until_nothing_is_held()


async def mixed_load(server, count, seed):
    """A third of the requests are cancelled, after a random time or a random number of messages."""
    rng, gate, outcomes = random.Random(seed), asyncio.Semaphore(12), []

    async def over_grpc(prompt, tokens, messages):
        sampling = SamplingParams(max_tokens=tokens, ignore_eos=True)
        call = stub.Generate(GenerateRequest(prompt_token_ids={"ids": prompt}, sampling=sampling))
        try:
            for _ in range(messages):
                if (response := await call.read()).finish_reason:
                    return response.usage.completion_tokens, response.route.transport
        finally:
            call.cancel()

    def outcome_of(reply):
        return reply["usage"]["completion_tokens"], reply["splitserve"]["transport"]

    async def over_http(prompt, tokens, messages, stream):
        body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": stream}
        body["stream_options"] = {"include_usage": True}
        if not stream:  # whose text may hold characters that httpx would end a line at
            return outcome_of((await http.post("/v1/completions", json=body)).json())
        async with http.stream("POST", "/v1/completions", json=body) as response:
            async for line in response.aiter_lines():
                if '"completion_tokens"' in line:
                    return outcome_of(json.loads(line.removeprefix("data: ")))
                if (messages := messages - bool(line)) == 0:
                    break
        return None

    async def one(index, api, prompt, tokens, patience, messages):
        async with gate:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    result = await api(prompt, tokens, messages)
                    if index % 3:
                        outcomes.append(result == (tokens, "nixl"))

    apis = [over_grpc, partial(over_http, stream=True), partial(over_http, stream=False)]
    requests = []
    for index in range(count):
        prompt = random_prompt(rng.randrange(4), rng.choice([0, 48])) + random_prompt(
            rng.random(), rng.randint(1, 200)
        )
        if index % 3:
            plan = rng.choice([1, 2, 30]), None, 1000
        else:
            plan = 500, rng.uniform(0, rng.choice([0.02, 0.3])), rng.randint(1, 20)
        requests.append(one(index, rng.choice(apis), prompt, *plan))
    async with (
        grpc.aio.insecure_channel(server.grpc) as channel,
        httpx.AsyncClient(base_url=server.url, timeout=120) as http,
    ):
        stub = InferenceStub(channel)
        await asyncio.gather(*requests)
    return outcomes


@pytest.mark.parametrize("count", [200, pytest.param(5000, marks=pytest.mark.slow)])
def test_cancelling_a_third_of_a_mixed_load_leaves_no_block_or_lease(stack, count):
    earlier = len(stack.process.output)  # other tests share the stack
    outcomes = asyncio.run(mixed_load(stack, count, seed=count))
    assert outcomes == [True] * (count * 2 // 3)
    stack.wait_until_nothing_is_held()
    assert [worker["state"] for worker in stack.workers()] == ["ready", "ready"]
    complaint = re.search("(?s)(WARNING|ERROR|Traceback).{0,3000}", stack.process.output[earlier:])
    assert not complaint, complaint[0]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_each_family_matches_transformers_across_the_handoff(tmp_path, family):
    folder = save_tiny_checkpoint(
        tmp_path, family, sliding_window=30 if family == "mistral" else None
    )
    prompt = random_prompt(family, 100)
    with up(folder, "--dtype", "float32", "--disagg", "always") as server:
        reply = server.complete(prompt, max_tokens=30, logprobs=0)
    tokens, logprobs = Oracle(folder).greedy(prompt, 30)
    assert_handed_off(reply)
    assert reply["choices"][0]["token_ids"] == tokens
    expected = pytest.approx(logprobs.max(dim=1).values.tolist(), abs=1e-3)
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == expected
