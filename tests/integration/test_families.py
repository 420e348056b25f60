"""Hybrid, mixture-of-experts and MLA models across the handoff, against `transformers`."""

import asyncio
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from splitserve.common.rpc.channels import connect
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.wire.messages import sampling_to_proto
from splitserve.protos.v1.decode_pb2 import DecodeRequest
from splitserve.router.fleet.token_feed import DecodeClient
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import generate, make_engine, random_prompt
from tests.support.oracle import Oracle
from tests.support.processes import assert_handed_off, eventually, up
from tests.support.services import local_worker
from tests.support.workers import (
    WorkerProcess,
    Workers,
    assert_all_handed_off,
    assert_close_outputs,
    outputs,
    outputs_of_sequences,
)

GREEDY = SamplingParams(max_tokens=10, temperature=0, logprobs=0)
# Shorter than the conv kernel, and on either side of a block of 16 and a chunk of 50.
LENGTHS = [1, 2, 3, 15, 16, 17, 49, 50, 51, 101]
slow = pytest.mark.slow


def requests_for(seed):
    return [(random_prompt(f"{seed} {length}", length), GREEDY) for length in LENGTHS]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("hybrid"), "nemotron_h")


@pytest.fixture(scope="module")
def workers(hybrid):
    with Workers(hybrid, "--peer-timeout 60") as start:
        yield start


@pytest.mark.parametrize(
    ("source", "target"),
    [
        pytest.param("", "--tp 4", marks=slow),
        pytest.param("--tp 4", "", marks=slow),
        pytest.param("--tp 2", "--tp 3", marks=slow),
        ("--pp 2", ""),
        ("", "--tp 3"),
        pytest.param("", "--pp 3", marks=slow),
        ("--block-size 24 --verify-transfers", ""),
        ("", "--block-size 7 --transport grpc"),
    ],
)
def test_a_hybrid_crosses_layouts(hybrid, workers, source, target):
    prefill, decode = workers("prefill", source), workers("decode", target)
    requests = requests_for(source + target)
    replies = decode.generate(requests, prefill, at_once=3)
    assert_all_handed_off(replies, "grpc" if "grpc" in target else "nixl")
    assert_close_outputs(outputs(replies), Oracle(hybrid).outputs(requests))
    assert outputs(replies) == outputs_of_sequences(generate(make_engine(hybrid), requests))

    # The prompt's checkpoint came too, so decode can start from it by itself.
    [again] = decode.generate(requests[-1:])
    assert again.route.computed_prompt_tokens == (3 if "block-size 7" in target else 5)
    assert outputs([again]) == outputs(replies[-1:])
    for worker in (prefill, decode):
        worker.wait_until_nothing_is_held()


def test_a_hybrid_is_bit_identical_on_every_route(hybrid, workers):
    requests = [
        (random_prompt(n, 1 + 7 * n), SamplingParams(30, temperature=n % 2, seed=n, logprobs=0))
        for n in range(16)
    ]
    engine = make_engine(hybrid)
    alone = outputs_of_sequences([generate(engine, [request])[0] for request in requests])
    warm = generate(engine, requests)
    assert [s.counters.cached_tokens for s in warm] == [
        (len(p) - 1) // 16 * 16 for p, _ in requests
    ]
    assert outputs_of_sequences(warm) == alone

    block_bytes = engine.info.group_bytes[0]
    tight = make_engine(
        hybrid, kv_cache_gb=14 * block_bytes / 2**30, state_cache_gb=0.001, max_batch_tokens=13
    )
    preempted = generate(tight, requests)
    assert sum(sequence.counters.preemptions for sequence in preempted) > 0
    assert outputs_of_sequences(preempted) == alone

    for at_once in (16, 1):  # cold, then cached
        replies = workers("decode").generate(requests, workers("prefill"), at_once)
        assert_all_handed_off(replies)
        assert outputs(replies) == alone


def test_the_next_turn_of_a_hybrid_skips_its_history_and_changes_no_bit(hybrid):
    engine, params = make_engine(hybrid), SamplingParams(max_tokens=45, logprobs=0)
    [first] = generate(engine, [(random_prompt(0, 70), params)])
    following = first.tokens + random_prompt(1, 9)
    edited = [*first.tokens[:75], 3, *following[75:]]
    turns = generate(engine, [(following, params), (edited, params)])
    assert [turn.counters.cached_tokens for turn in turns] == [112, 64]
    cold = generate(make_engine(hybrid), [(following, params), (edited, params)])
    assert outputs_of_sequences(turns) == outputs_of_sequences(cold)


@pytest.mark.anyio
@pytest.mark.parametrize("erased", [None, "ssm", "conv_x", "conv_bc"])
async def test_zeroing_a_transferred_state_changes_the_output(hybrid, workers, erased):
    request = random_prompt(0, 40), GREEDY
    message = DecodeRequest(prompt_token_ids=request[0], sampling=sampling_to_proto(GREEDY))
    message.prefill.address = await asyncio.to_thread(workers("prefill").worker_address)
    async with (
        local_worker("decode", hybrid, peer_timeout=60) as (worker, at),
        connect(at) as channel,
    ):
        fetch = worker.puller.fetch

        async def fetch_and_erase(*arguments):
            receipts = await fetch(*arguments)
            if pool := worker.engine.storage.pools.get(erased):
                pool.memory[pool.offset : pool.stop].zero_()
            return receipts

        worker.puller.fetch = fetch_and_erase
        tokens = [t async for part in DecodeClient(channel).decode(message) for t in part.token_ids]
    [(expected, _)] = Oracle(hybrid).outputs([request])
    assert (tokens == expected) == (erased is None)


@pytest.mark.parametrize(
    ("family", "source", "target"),
    [
        ("mamba2", "--pp 2", "--block-size 5"),
        ("deepseek_v3", "--tp 2", "--block-size 5"),
        pytest.param("granitemoehybrid", "", "--tp 2", marks=slow),
        pytest.param("mamba2", "--tp 3", "--tp 2 --pp 2", marks=slow),
        pytest.param("deepseek_v3", "--pp 2", "--tp 4", marks=slow),
        pytest.param("granitemoehybrid", "--tp 4", "--pp 3", marks=slow),
        pytest.param("mixtral", "", "", marks=slow),
        pytest.param("qwen3_moe", "", "", marks=slow),
        pytest.param("mixtral", "--tp 2", "--tp 3", marks=slow),
        pytest.param("qwen3_moe", "--tp 3", "--pp 2", marks=slow),
    ],
)
def test_each_family_matches_transformers_across_the_handoff(tmp_path, family, source, target):
    folder, requests = save_tiny_checkpoint(tmp_path, family), requests_for(family)
    with Workers(folder, "--peer-timeout 60") as start:
        prefill, decode = start("prefill", source), start("decode", target)
        replies = decode.generate(requests, prefill, at_once=3)
    assert_all_handed_off(replies)
    assert_close_outputs(outputs(replies), Oracle(folder).outputs(requests))
    assert outputs(replies) == outputs_of_sequences(generate(make_engine(folder), requests))
    if family == "deepseek_v3" and "--block-size" in target:  # one latent, read from one replica
        assert replies[0].route.transferred_bytes == 3 * 16 * (28 + 8) * 4


def complete_all(server, requests, clients):
    def one(request):
        return server.complete(request[0], max_tokens=GREEDY.max_tokens, logprobs=0)

    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(one, requests))
    choices = [reply["choices"][0] for reply in replies]
    return replies, [(c["token_ids"], c["logprobs"]["token_logprobs"]) for c in choices]


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("nemotron_h", "--decode-dp 2 --ep"),
        ("qwen3_moe", "--decode-dp 2 --decode-tp 2 --ep --pad-steps --overlap-steps on"),
        pytest.param("nemotron_h", "--decode-dp 3 --decode-pp 2 --ep --pad-steps", marks=slow),
        pytest.param("mixtral", "--dp 2", marks=slow),
        pytest.param("qwen3_moe", "--prefill-dp 2 --decode-dp 3 --ep", marks=slow),
        pytest.param("deepseek_v3", "--decode-dp 2 --decode-pp 2 --ep", marks=slow),
        pytest.param("granitemoehybrid", "--decode-dp 2 --decode-tp 2 --ep", marks=slow),
    ],
)
def test_replicas_serve_alone_and_together_without_changing_the_output(tmp_path, family, flags):
    folder, requests = save_tiny_checkpoint(tmp_path, family), requests_for(family)
    expected = outputs_of_sequences(generate(make_engine(folder), requests))
    with up(folder, "--disagg", "always", "--kv-cache-gb", "0.02", *flags.split()) as server:
        alone, alone_outputs = complete_all(server, requests, clients=1)
        together, together_outputs = complete_all(server, requests * 3, clients=12)
        server.wait_until_nothing_is_held()
        [decode] = server.workers("decode")
    for reply in alone + together:
        assert_handed_off(reply)
    assert {reply["splitserve"]["decode_dp_rank"] for reply in alone} == {0}
    used = {reply["splitserve"]["decode_dp_rank"] for reply in together}
    assert used == set(range(decode["layout"]["dp"])) == set(range(len(decode["replicas"])))
    assert together_outputs == alone_outputs * 3
    assert_close_outputs(alone_outputs, expected)
    if "-tp" not in flags:  # which sums in another order
        assert alone_outputs == expected


def test_replicas_that_share_experts_sleep_together_and_fail_together(hybrid):
    with WorkerProcess("decode", hybrid, "--dp 2 --ep") as worker:
        worker.generate(requests_for(0)[:1])
        steps = [GREEDY.max_tokens] * 2
        eventually(lambda: worker.steps_of_each_replica() == steps)
        time.sleep(1)
        assert worker.steps_of_each_replica() == steps

        os.kill(worker.describe().pids[1], signal.SIGKILL)
        assert worker.popen.wait(60) == 1
