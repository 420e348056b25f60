"""Output is a function of the request, whatever else the engine is doing."""

import asyncio
import threading
from dataclasses import replace

import pytest
import safetensors.torch
import torch

from splitserve.common.base.errors import RankError
from splitserve.common.engine.loop import EngineLoop
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.scheduler.request import EngineRequest
from tests.support.checkpoints import copy_with, save_tiny_checkpoint
from tests.support.engines import generate, make_engine, random_prompt

WAYS = [{"temperature": 0}, {}, {"temperature": 0.8, "top_k": 20}, {"top_p": 0.7}]
REQUESTS = [
    (random_prompt(i, 1 + 9 * i), SamplingParams(max_tokens=40, seed=i, logprobs=3, **WAYS[i % 4]))
    for i in range(16)
]


DTYPES = ["float32/auto", "bfloat16/auto", "float16/auto", "bfloat16/int8", "float32/fp8"]


@pytest.fixture(scope="module", params=DTYPES)
def engine_with(request, tmp_path_factory):
    sliding = {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 2}
    folder = save_tiny_checkpoint(tmp_path_factory.mktemp("qwen3"), "qwen3", head_dim=16, **sliding)
    dtype, kv_dtype = request.param.split("/")
    return lambda **settings: make_engine(folder, dtype=dtype, kv_dtype=kv_dtype, **settings)


@pytest.fixture(scope="module")
def alone(engine_with):
    engine = engine_with()
    return [generate(engine, [request])[0].output.samples for request in REQUESTS]


def samples(sequences):
    return [sequence.output.samples for sequence in sequences]


def test_a_batch_of_16_is_bit_identical(engine_with, alone):
    assert samples(generate(engine_with(max_batch_tokens=4096), REQUESTS)) == alone


@pytest.mark.parametrize("chunk", [1, 7, 64, 65])
def test_any_chunk_size_is_bit_identical(engine_with, alone, chunk):
    assert samples(generate(engine_with(max_batch_tokens=chunk), REQUESTS)) == alone


@pytest.mark.parametrize(("block_size", "threads"), [(1, 1), (24, 3)])
def test_any_block_size_and_thread_count_is_bit_identical(engine_with, alone, block_size, threads):
    assert samples(generate(engine_with(block_size=block_size, threads=threads), REQUESTS)) == alone


def test_a_warm_cache_is_bit_identical(engine_with, alone):
    engine = engine_with()
    generate(engine, REQUESTS)
    warm = generate(engine, REQUESTS)
    assert [s.counters.cached_tokens for s in warm] == [
        (len(p) - 1) // 16 * 16 for p, _ in REQUESTS
    ]
    assert samples(warm) == alone


def test_preemption_is_bit_identical(engine_with, alone):
    block_bytes = sum(engine_with().info.group_bytes)
    sequences = generate(engine_with(kv_cache_gb=14 * block_bytes / 2**30), REQUESTS)
    assert sum(sequence.counters.preemptions for sequence in sequences) >= 3
    assert samples(sequences) == alone


def test_prefilling_a_reply_continues_it_exactly(engine_with, alone):
    prompt, params = REQUESTS[5]
    resumed = prompt + [sample.token for sample in alone[5][:25]], replace(params, max_tokens=15)
    assert generate(engine_with(), [resumed])[0].output.samples == alone[5][25:]


def test_another_seed_gives_other_tokens(tiny):
    requests = [([5, 6], SamplingParams(max_tokens=20, seed=seed)) for seed in (1, 2, 1)]
    first, second, again = samples(generate(make_engine(tiny), requests))
    assert first == again != second


def test_a_stop_token_ends_the_reply_and_is_part_of_it(tiny):
    engine, params = make_engine(tiny), SamplingParams(max_tokens=20, seed=3)
    [free] = generate(engine, [([5, 6], params)])
    stop = free.output.samples[7].token
    [stopped] = generate(engine, [([5, 6], replace(params, stop_token_ids=frozenset([stop])))])
    assert (free.output.finish_reason, stopped.output.finish_reason) == ("length", "stop")
    assert stopped.tokens == free.tokens[: free.tokens.index(stop, 2) + 1]


def test_nan_logits_fail_their_request_alone(tiny):
    engine, params = make_engine(tiny), SamplingParams(max_tokens=4)
    poisoned = random_prompt(0, 20)
    generate(engine, [(poisoned, params)])
    engine.storage.pools["kv"].pages_by_layer()[0].data[0] = torch.nan
    bad, good = generate(engine, [(poisoned, params), (random_prompt(1, 20), params)])
    assert "NaN" in str(bad.output.error)
    assert (good.output.error, good.output.finish_reason) == (None, "length")


def test_a_broken_token_does_not_spoil_the_cached_prefix_before_it(tiny, tmp_path):
    weights = copy_with(tiny, tmp_path / "m") / "model.safetensors"
    tensors = safetensors.torch.load(weights.read_bytes())
    tensors["model.embed_tokens.weight"][0] = torch.nan
    safetensors.torch.save_file(tensors, weights)
    prompt, params = random_prompt(0, 20), SamplingParams(max_tokens=1, logprobs=0)
    engine = make_engine(weights.parent)
    [bad], [good] = (generate(engine, [(p, params)]) for p in ([*prompt, 0, 5], prompt))
    assert "NaN" in str(bad.output.error)
    assert good.counters.cached_tokens == 16
    assert [good.output.samples] == samples(generate(make_engine(tiny), [(prompt, params)]))


@pytest.mark.anyio
async def test_a_hung_step_ends_the_engine_loop(tiny, monkeypatch):
    engine, release = make_engine(tiny), threading.Event()
    monkeypatch.setattr(engine.runner, "launch", lambda *_: release.wait(60))
    loop = EngineLoop(engine, step_timeout=0.05, quarantine_timeout=1)
    with loop.submit(EngineRequest([1], None)), pytest.raises(RankError, match="--step-timeout"):
        await asyncio.wait_for(loop.run(), 30)
    release.set()


@pytest.mark.parametrize("family", ["llama", "nemotron_h", "deepseek_v3"])
def test_int8_weights_are_close_to_the_checkpoints_and_bit_identical_in_a_batch(tmp_path, family):
    folder, scoring = save_tiny_checkpoint(tmp_path, family), SamplingParams(1, prompt_logprobs=0)
    exact, small = make_engine(folder), make_engine(folder, quantize="int8")
    assert small.info.numerics == f"{exact.info.numerics}/weights-int8"
    scored = (generate(engine, [(random_prompt(0, 99), scoring)])[0] for engine in (exact, small))
    before, after = (
        torch.tensor([s.logprob for s in sequence.output.scores]) for sequence in scored
    )
    assert 0 < (before - after).abs().median() < 0.1
    alone = [generate(small, [request])[0].output.samples for request in REQUESTS[:4]]
    assert samples(generate(make_engine(folder, quantize="int8"), REQUESTS[:4])) == alone
