"""Every feature with every family. A family joins by having an entry in `TINY`."""

import asyncio

import pytest
import torch

from splitserve.common.sampling.params import SamplingParams
from splitserve.common.spec.registry import read_spec
from tests.support import speculation
from tests.support.checkpoints import CONTEXT, TINY, copy_with, tiny_config
from tests.support.engines import generate, make_engine, random_prompt, sequence_of
from tests.support.oracle import Oracle
from tests.support.ranks import assert_matches_transformers, logits_at_stops
from tests.support.services import local_worker
from tests.support.workers import (
    Workers,
    assert_all_handed_off,
    assert_close_outputs,
    decode_all,
    outputs,
    outputs_of_sequences,
)

GREEDY = SamplingParams(max_tokens=30, temperature=0, logprobs=0)
# On either side of each tiny model's window, and of a conv's taps.
REQUESTS = [(random_prompt(length, length), GREEDY) for length in (2, 17, 51, 70, 101)]
QUANTISED = {"quantize": "int4", "kv_dtype": "int8"}
WITH_EXPERTS = [family for family in TINY if read_spec(tiny_config(family).to_dict()).experts]
slow = pytest.mark.slow


def families(*by_default, among=TINY):
    return [one if one in by_default else pytest.param(one, marks=slow) for one in among]


# One for each way of keeping state that the tests of the older families do not have.
KINDS = families("gpt_oss", "gemma4_text", "llama4_text", "qwen3_5_moe_text", "lfm2", "deepseek_v4")


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("stored", [{}, pytest.param(QUANTISED, marks=slow)], ids=["", "quantised"])
def test_batches_prefixes_the_host_tier_and_the_handoff_change_no_bit(models, family, stored):
    folder = models.target(family)
    engine = make_engine(folder, block_size=4, **stored)
    alone = outputs_of_sequences([generate(engine, [request])[0] for request in REQUESTS])
    warm = generate(engine, REQUESTS)
    assert [s.counters.cached_tokens for s in warm] == [(len(p) - 1) // 4 * 4 for p, _ in REQUESTS]
    assert outputs_of_sequences(warm) == alone

    info = engine.info
    paged = zip(info.group_bytes, info.layouts[0], strict=True)
    gb = 36 * sum(size for size, group in paged if group.retention.paged) / 2**30
    small = {"block_size": 4, "max_model_len": 132, "max_batch_tokens": 23, "host_cache_gb": 0.01}
    tight = make_engine(folder, **small, **stored, kv_cache_gb=gb or 0.01, state_cache_gb=0.001)
    cold, again = (generate(tight, REQUESTS) for _ in range(2))
    assert outputs_of_sequences(cold) == outputs_of_sequences(again) == alone
    assert all(sequence.counters.cached_tokens for sequence in again[1:])

    async def hand_off():
        both = {"transport": "grpc", "threads": 1, "peer_timeout": 60} | stored
        async with (
            local_worker("prefill", folder, block_size=7, **both) as (_, source),
            local_worker("decode", folder, **both) as (_, target),
        ):
            return await decode_all(target, REQUESTS, source, at_once=3)

    replies = asyncio.run(hand_off())
    assert_all_handed_off(replies, "grpc")
    assert outputs(replies) == alone


@pytest.mark.parametrize("family", families("gemma4_text"))
def test_a_reply_that_fails_over_goes_on_with_the_same_bits(models, family):
    """The next worker gets only the tokens, and computes them as it would a prompt."""
    folder, kept = models.target(family), 13
    whole = outputs_of_sequences(generate(make_engine(folder), REQUESTS))
    engine = make_engine(folder, block_size=7, max_batch_tokens=23)
    resumed = [
        sequence_of(*request, choices={0: tokens[:kept]}, resumed=True)
        for request, (tokens, _) in zip(REQUESTS, whole, strict=True)
    ]
    for sequence in resumed:
        engine.add(sequence)
    while engine.step().chunks:
        pass
    assert outputs_of_sequences(resumed) == [(ids[kept:], values[kept:]) for ids, values in whole]


@pytest.mark.parametrize("family", families("gemma4_text", "llama4_text", "deepseek_v4"))
def test_speculation_changes_no_bit(models, family):
    """Drafts are taken back across the edges of blocks, windows and chunks."""
    folder, requests = models.target(family), speculation.REQUESTS
    drafting = {"speculate": "ngram", "speculate_always": True, "speculate_tokens": 4}
    engine = make_engine(folder, **drafting, block_size=3, max_batch_tokens=25)
    cold, warm = (generate(engine, requests) for _ in range(2))
    plain = outputs_of_sequences(generate(make_engine(folder), requests))
    assert outputs_of_sequences(cold) == outputs_of_sequences(warm) == plain
    counts = [(s.counters.drafts.drafted, s.counters.drafts.accepted) for s in cold]
    speculation.assert_some_right_and_some_wrong(counts)


@pytest.mark.parametrize("family", families("gpt_oss", "qwen3_5_moe_text"))
def test_quantised_weights_and_caches_differ_only_by_rounding(models, tmp_path, family):
    """A rounding may change an expert, and a row with it. A misplaced weight changes them all."""
    folder = models.target(family)
    if "index_topk" in TINY[family]:  # it could also change the few tokens that each row reads
        folder = copy_with(folder, tmp_path / "dense", index_topk=CONTEXT)
    rounded = logits_at_stops(folder, quantize="int8", kv_dtype="int8")
    exact = logits_at_stops(folder)
    assert 0 < (rounded - exact).abs().median() < exact.std() / 8


@pytest.mark.parametrize("family", families("llama4_text", "gemma4_text", among=WITH_EXPERTS))
def test_experts_dealt_out_to_replicas_change_no_bit(models, family):
    folder = models.target(family)
    dealt = logits_at_stops(folder, tp=2, dp=2, ep=True)
    assert_matches_transformers(dealt, folder)
    assert torch.equal(dealt, logits_at_stops(folder))


@pytest.mark.parametrize("family", families("gpt_oss", "gemma4_text", "llama4_text"))
@pytest.mark.parametrize(
    "stored",
    [QUANTISED, pytest.param({}, marks=slow), pytest.param({"dtype": "bfloat16"}, marks=slow)],
    ids=["quantised", "float32", "bfloat16"],
)
def test_tp_changes_no_bit(models, family, stored):
    whole, *split = (logits_at_stops(models.target(family), tp=tp, **stored) for tp in range(1, 5))
    assert [torch.equal(logits, whole) for logits in split] == [True] * 3


@slow
@pytest.mark.parametrize("family", TINY)
def test_tp_2_hands_off_to_pp_2_with_another_block_size(models, family):
    folder = models.target(family)
    with Workers(folder, "--peer-timeout 60") as start:
        prefill, decode = start("prefill", "--tp 2"), start("decode", "--pp 2 --block-size 7")
        replies = decode.generate(REQUESTS, prefill, at_once=3)
    assert_all_handed_off(replies)
    assert_close_outputs(outputs(replies), Oracle(folder).outputs(REQUESTS))
    assert outputs(replies) == outputs_of_sequences(generate(make_engine(folder), REQUESTS))
