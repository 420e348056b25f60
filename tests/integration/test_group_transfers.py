"""Handoffs, loans and drains between real workers, for models with windows and two KV shapes."""

import asyncio
import sys

import pytest

from splitserve.common.rpc.channels import connect
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.wire.messages import sampling_to_proto
from splitserve.protos.v1.decode_pb2 import DecodeRequest
from splitserve.router.fleet.token_feed import DecodeClient
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import generate, make_engine, random_prompt
from tests.support.two_shapes import with_two_shapes
from tests.support.workers import (
    WorkerProcess,
    Workers,
    assert_all_handed_off,
    assert_close_outputs,
    outputs,
    outputs_of_sequences,
)

WINDOW, BLOCK = 64, 16
HEAD_BYTES = 2 * 12 * 4  # of one token's keys and values in one layer
WINDOWED_TOKEN_BYTES = 3 * 2 * HEAD_BYTES
PARAMS = SamplingParams(max_tokens=40, seed=1, logprobs=0)


def aggregated(model, requests):
    return outputs_of_sequences(generate(make_engine(model), requests))


def bytes_read(worker):
    return sum(worker.describe().totals.read_bytes.values())


def assert_about_one_window(size):
    assert WINDOW - 1 <= size / WINDOWED_TOKEN_BYTES <= WINDOW + 2 * BLOCK


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windowed")
    return save_tiny_checkpoint(folder, "mistral", sliding_window=WINDOW)


@pytest.fixture(scope="module")
def workers(windowed):
    with Workers(windowed, "--peer-timeout 60 --verify-transfers") as start:
        yield start


def test_two_kv_shapes_and_a_window_are_handed_off_from_tp_2_to_pp_2(tmp_path):
    layers = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 2}
    oracle = save_tiny_checkpoint(tmp_path / "qwen2", "qwen2", **layers)
    model = with_two_shapes(oracle, tmp_path / "two_shapes")
    greedy = SamplingParams(max_tokens=12, temperature=0, logprobs=0)
    requests = [(random_prompt(length, length), greedy) for length in (1, 49, 330)]
    command, flags = (sys.executable, "-m", "tests.support.two_shapes"), "--peer-timeout 60"
    with (
        WorkerProcess(
            "prefill", model, f"{flags} --tp 2 --verify-transfers", command=command
        ) as tp,
        WorkerProcess("decode", model, f"{flags} --pp 2", command=command) as pp,
    ):
        replies = pp.generate(requests, tp)
        assert {reply.route.prefill_worker for reply in replies} == {tp.describe().id}
        for worker in (tp, pp):
            worker.wait_until_nothing_is_held()
    assert_all_handed_off(replies)
    assert_close_outputs(outputs(replies), aggregated(oracle, requests))
    # Two layers keep every token, with 2 and 6 heads. The third keeps a window, with 2.
    blocks = [(1, 1), (4, 4), (21, 5)]
    assert [reply.route.transferred_bytes for reply in replies] == [
        (8 * full + 2 * window) * BLOCK * HEAD_BYTES for full, window in blocks
    ]


@pytest.mark.parametrize("target", ["", "--block-size 64", "--block-size 5"])
def test_a_handoff_of_ten_windows_moves_one_and_changes_no_bit(windowed, workers, target):
    prefill, decode = workers("prefill"), workers("decode", target)
    prompt = random_prompt(target, 10 * WINDOW + 20)
    # The second leaves the first inside the window that the reader has cached.
    requests = [(prompt, PARAMS), (prompt[:-10] + prompt[:30], PARAMS)]
    replies = decode.generate(requests, prefill)
    assert_all_handed_off(replies)
    assert outputs(replies) == aggregated(windowed, requests)
    assert_about_one_window(replies[0].route.transferred_bytes)
    for worker in (prefill, decode):
        worker.wait_until_nothing_is_held()


def test_a_loan_of_ten_windows_moves_one_and_changes_no_bit(windowed, workers):
    lender, borrower = workers("decode"), workers("decode", "--block-size 5")
    prompt, before = random_prompt("loan", 10 * WINDOW + 1), bytes_read(borrower)
    lender.generate([(prompt, PARAMS)])
    requests = [(prompt + prompt[:9], PARAMS)]
    loan = {"address": lender.worker_address(), "tokens": 10 * WINDOW}
    [reply] = borrower.generate(requests, lender=loan)
    assert reply.route.borrowed_prompt_tokens == 10 * WINDOW
    assert outputs([reply]) == aggregated(windowed, requests)
    assert_about_one_window(bytes_read(borrower) - before)


def test_a_paused_request_takes_only_its_window_along_and_computes_nothing_again(
    windowed, workers, tmp_path
):
    prompt, params = random_prompt("drain", 10 * WINDOW), SamplingParams(300, seed=1, logprobs=0)

    async def tokens_until_paused(address):
        request = DecodeRequest(prompt_token_ids=prompt, sampling=sampling_to_proto(params))
        async with connect(address) as channel:
            call, tokens = DecodeClient(channel).decode(request, 240), []
            while not (part := await call.read()).paused:
                tokens += part.token_ids
                await call.steer(pause=True)
            return tokens

    slowly = {"command": (sys.executable, "-m", "tests.support.slow_worker")}
    with WorkerProcess("decode", windowed, env={"CRAWL": str(tmp_path)}, **slowly) as leaving:
        staying, address = workers("decode"), leaving.worker_address()
        before, first = bytes_read(staying), asyncio.run(tokens_until_paused(address))
        [rest] = staying.generate(
            [(prompt, params)],
            choices=[{"output_token_ids": first}],
            lender={"address": address, "tokens": len(prompt) + len(first)},
            resumed=True,
        )
    [(tokens, logprobs)] = aggregated(windowed, [(prompt, params)])
    assert outputs([rest]) == [(tokens[len(first) :], logprobs[len(first) :])]
    assert rest.route.recomputed_tokens == 0
    assert_about_one_window(bytes_read(staying) - before)
