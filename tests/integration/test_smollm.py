"""A real model, through the whole stack."""

import contextlib
import json
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import grpc
import pytest
import transformers

from splitserve.protos.v1.inference_pb2 import GenerateRequest, SamplingParams
from splitserve.protos.v1.inference_pb2_grpc import InferenceStub
from tests.support.checkpoints import SMOLLM
from tests.support.oracle import Oracle
from tests.support.processes import assert_handed_off, eventually, output_of, up
from tests.support.programs import require_program

PROMPTS = [
    "A",
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "SELECT name, COUNT(*) FROM orders",
    "1, 1, 2, 3, 5, 8, 13,",
    "Es war einmal ein König, der",
    "日本の首都は",
    "🙂🙃🙂🙃",
    "   \n\n\t",
    '{"name": "kettle", "price":',
    "<html><head><title>",
    "To be, or not to be, that is the",
    "Q: What is 17 times 23?\nA:",
    "\\int_0^1 x^2 \\, dx =",
    "#include <stdio.h>\n\nint main(",
    "Dear committee,\n\nI am writing to",
    "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n",
    "<|im_start|>system\nAnswer in rhyme.<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n",
    "The river bends past the old mill, and the miller counts his sacks. " * 12,
    " ".join(f"Item {n} costs {n * 37 % 101} coins." for n in range(60)),
]
NEW_TOKENS = 24


@pytest.fixture(scope="module")
def server():
    flags = "--dtype float32 --disagg always --kv-cache-gb 0.5 --max-batch-tokens 64"
    with up(SMOLLM, *flags.split()) as server:
        yield server


@pytest.mark.parametrize(
    "prompts",
    [
        pytest.param([PROMPTS[n] for n in (0, 2, 7, 16, 18)], id="5"),
        pytest.param(PROMPTS, id="20", marks=pytest.mark.slow),
    ],
)
def test_varied_prompts_match_transformers(server, smollm, prompts):
    sampling = SamplingParams(max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True, logprobs=3)
    with grpc.insecure_channel(server.grpc) as channel, ThreadPoolExecutor(20) as pool:
        call = InferenceStub(channel).Generate
        streams = list(
            pool.map(lambda p: list(call(GenerateRequest(prompt=p, sampling=sampling))), prompts)
        )

    oracle, tokenizer = Oracle(smollm), transformers.AutoTokenizer.from_pretrained(smollm)
    worst = 0
    for prompt, stream in zip(prompts, streams, strict=True):
        assert (stream[-1].route.transport, stream[-1].route.transferred_bytes > 0) == (
            "nixl",
            True,
        )
        tokens = [token for message in stream for token in message.token_ids]
        # If each token is the oracle's choice after those before it, this is its greedy reply.
        logprobs = oracle.logprobs(tokenizer.encode(prompt) + tokens[:-1])[-NEW_TOKENS:]
        assert tokens == logprobs.argmax(dim=1).tolist()
        assert "".join(m.text for m in stream) == tokenizer.decode(tokens, skip_special_tokens=True)
        entries = [entry for message in stream for entry in message.logprobs]
        for token, entry, expected in zip(tokens, entries, logprobs, strict=True):
            pairs = [(token, entry.logprob), *((c.token_id, c.logprob) for c in entry.top)]
            worst = max(worst, *(abs(value - expected[id].item()) for id, value in pairs))
    print(f"largest logprob difference: {worst:.1e}")
    assert worst < 1e-3


@pytest.mark.parametrize("program", ["curl", "grpcurl"])
def test_the_calls_in_the_ready_message_work_as_printed(server, program):
    [line] = re.findall(rf"^  ({program} .*)$", server.process.output, re.MULTILINE)
    command = [require_program(program), *shlex.split(line)[1:]]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    last = json.loads(result.stdout[result.stdout.rfind("\n{") + 1 :])
    assert last["usage"]["completion_tokens"] > 0
    assert last["splitserve" if program == "curl" else "route"]["transport"] == "nixl"


def test_a_chat_ends_at_the_end_of_its_turn(server):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    body = {"model": SMOLLM, "messages": question, "temperature": 0}
    [choice] = server.http.post("/v1/chat/completions", json=body).json()["choices"]
    assert choice["finish_reason"] == "stop"
    assert "Paris" in choice["message"]["content"]
    assert "<|im_end|>" not in choice["message"]["content"]


def test_a_client_that_leaves_during_a_long_prefill_stops_it(server):
    prompt = list(range(1000, 5000))
    with grpc.insecure_channel(server.grpc) as channel:
        call = InferenceStub(channel).Generate(GenerateRequest(prompt_token_ids={"ids": prompt}))
        eventually(lambda: server.workers("prefill")[0]["blocks_held"])
        call.cancel()
    server.wait_until_nothing_is_held()
    # What prefill got through is in its cache.
    reply = server.complete(prompt[:641], max_tokens=1)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] < 640


@pytest.mark.parametrize("stream", [False, True])
def test_an_http_client_that_leaves_cancels_its_generation(server, stream):
    body = {"prompt": "Count:", "max_tokens": 8000, "ignore_eos": True, "stream": stream}
    with contextlib.closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        eventually(lambda: server.workers("decode")[0]["blocks_held"] > 1)
    held = []
    eventually(lambda: held.append(server.workers("decode")[0]["blocks_held"]) or not held[-1])
    assert max(held) < 100  # of the 500 that the whole reply would take


@pytest.mark.slow
def test_in_bfloat16_every_route_is_bit_identical():
    def outputs(server, clients):
        def one(index):
            # The short prompts get replies that together need twice the small pool below.
            max_tokens = 100 if len(PROMPTS[index]) < 200 else 20
            way = {"temperature": index % 2, "seed": index, "logprobs": 2}
            return server.complete(PROMPTS[index], max_tokens=max_tokens, **way)

        with ThreadPoolExecutor(clients) as pool:
            return list(pool.map(one, range(len(PROMPTS))))

    with up(SMOLLM, "--prefill", "0") as aggregated:
        alone = list(map(output_of, outputs(aggregated, clients=1)))
        assert list(map(output_of, outputs(aggregated, clients=16))) == alone
    flags = "--disagg always --max-batch-tokens 50 --kv-cache-gb 0.018"
    with up(SMOLLM, *flags.split()) as disaggregated:
        replies = outputs(disaggregated, clients=16)
    for reply in replies:
        assert_handed_off(reply)
    assert sum(reply["splitserve"]["preemptions"] for reply in replies) > 0
    assert list(map(output_of, replies)) == alone
