"""Speculation across the handoff, and between layouts."""

import itertools

import pytest

from splitserve.common.sampling.params import SamplingParams
from tests.support.eagle import task_text, train_pair
from tests.support.engines import generate, make_engine
from tests.support.processes import assert_handed_off, eventually, up
from tests.support.speculation import REQUESTS, assert_some_right_and_some_wrong
from tests.support.workers import Workers, assert_all_handed_off, outputs, outputs_of_sequences

ALWAYS = "--speculate-always --speculate-tokens 3 --verify-transfers"
slow = pytest.mark.slow


def counts(replies):
    return [(list(r.route.drafted_tokens), list(r.route.accepted_tokens)) for r in replies]


def counts_in_one_engine(target, flag, requests):
    engine = make_engine(target, speculate=flag, speculate_always=True, speculate_tokens=3)
    sequences = [generate(engine, [request])[0] for request in requests]
    return [(s.counters.drafts.drafted, s.counters.drafts.accepted) for s in sequences]


@pytest.mark.parametrize(
    ("kind", "family", "prefill", "decode"),
    [
        ("ngram", "nemotron_h", "", "--pp 2"),
        ("draft", "mistral", "--transport grpc", "--block-size 7"),
        ("eagle3", "nemotron_h", "--pp 3 --block-size 5", ""),
        ("mtp", "qwen3_5+mtp", "--block-size 5", ""),
        pytest.param("mtp", "nemotron_h+mtp", "--block-size 5", "--pp 2", marks=slow),
        pytest.param("mtp", "deepseek_v3+mtp", "--pp 3", "--block-size 7", marks=slow),
        pytest.param("eagle3", "mistral", "--block-size 5", "--pp 2", marks=slow),
        pytest.param("ngram", "llama", "", "", marks=slow),
        pytest.param("draft", "llama", "", "--block-size 7", marks=slow),
        pytest.param("draft", "nemotron_h", "--pp 2", "--pp 2", marks=slow),
        pytest.param("eagle3", "llama", "", "--pp 3", marks=slow),
    ],
)
def test_a_handoff_changes_neither_the_output_nor_the_drafts(models, kind, family, prefill, decode):
    target, flag = models.target(family), models.flag(kind, family)
    with Workers(target, f"--speculate {flag} {ALWAYS}") as workers:
        source, sink = workers("prefill", prefill), workers("decode", decode)
        plain = outputs_of_sequences(generate(make_engine(target), REQUESTS))
        alone = sink.generate(REQUESTS, source)
        assert_all_handed_off(alone, "grpc" if "grpc" in prefill else "nixl")
        assert outputs(alone) == plain
        assert outputs(sink.generate(REQUESTS, source, at_once=12)) == plain
        sink.wait_until_nothing_is_held()
    assert_some_right_and_some_wrong(counts(alone))
    assert counts(alone) == counts_in_one_engine(target, flag, REQUESTS)


@pytest.mark.parametrize(
    ("kind", "family", "layout"),
    [
        ("eagle3", "llama", "--tp 2"),
        pytest.param("draft", "nemotron_h", "--tp 2 --pp 2", marks=slow),
        pytest.param("mtp", "qwen3_next+mtp", "--tp 2 --pp 2", marks=slow),
        pytest.param("mtp", "deepseek_v3+mtp", "--tp 2 --dp 2 --ep", marks=slow),
        pytest.param("eagle3", "qwen3_moe", "--dp 2 --ep", marks=slow),
    ],
)
def test_it_combines_with_a_sharded_target(models, kind, family, layout):
    with Workers(models.target(family), layout) as workers:
        plain = workers("decode")
        speculating = workers("decode", f"--speculate {models.flag(kind, family)} {ALWAYS}")
        replies = speculating.generate(REQUESTS, at_once=4)
        assert outputs(replies) == outputs(plain.generate(REQUESTS, at_once=4))
    assert_some_right_and_some_wrong(counts(replies))


@pytest.mark.parametrize("kind", ["draft", pytest.param("eagle3", marks=slow)])
def test_a_worker_with_a_drafter_pairs_with_one_that_has_none(models, kind):
    target, flag = models.target("llama"), models.flag(kind)
    plain = outputs_of_sequences(generate(make_engine(target), REQUESTS))
    with Workers(target) as workers:
        without, drafting = workers("prefill"), workers("prefill", f"--speculate {flag} {ALWAYS}")
        replies = drafting.generate(REQUESTS[:6], without) + without.generate(
            REQUESTS[6:], drafting
        )
    assert_all_handed_off(replies)
    assert outputs(replies) == plain
    if kind == "draft":  # it reads the prompt itself
        assert counts(replies)[1:6] == counts_in_one_engine(target, flag, REQUESTS)[1:6]


def test_a_stack_reports_the_counts_of_its_drafts(models):
    requests = [(prompt, SamplingParams(22, temperature=0)) for prompt, _ in REQUESTS[1:4]]
    target = models.target("llama")
    assert _share(_counts_in_a_stack(target, f"draft:{target}", requests)) == 1


@slow
def test_a_stack_drafts_with_the_checkpoints_own_layers(models):
    requests = [(prompt, SamplingParams(22, temperature=0)) for prompt, _ in REQUESTS[1:3]]
    counts = _counts_in_a_stack(models.target("deepseek_v3+mtp"), "mtp", requests)
    assert all(len(drafted) == 3 for drafted, _ in counts)


@slow
def test_a_trained_head_is_mostly_right_where_ngrams_are_not(tmp_path):
    target, head = train_pair(tmp_path)
    texts = [text for seed in range(-40, 0) if _has_no_loop(text := task_text(seed, 32))]
    requests = [(text[:10], SamplingParams(22, temperature=0)) for text in texts]
    assert len(requests) >= 20

    eagle = _share(_counts_in_a_stack(target, f"eagle3:{head}", requests))
    ngram = _share(counts_in_one_engine(target, "ngram", requests))
    print(f"accepted: EAGLE-3 {eagle:.0%}, n-gram {ngram:.0%}")
    assert (eagle > 0.5, ngram < 0.2) == (True, True)


def _counts_in_a_stack(target, flag, requests):
    """Checks that the replies, the status and one engine all give the same."""
    flags = "--disagg", "always", "--speculate", flag, *ALWAYS.split()
    with up(target, *flags, "--kv-cache-gb", "0.01") as server:
        replies = [server.complete(prompt, max_tokens=22) for prompt, _ in requests]
        routes = [reply["splitserve"] for reply in replies]
        split = [(route["drafted_tokens"], route["accepted_tokens"]) for route in routes]
        by_position = [sum(accepted[n] for _, accepted in split) for n in range(3)]
        server.wait_until_nothing_is_held()
        eventually(lambda: server.workers("decode")[0]["accepted_tokens"] == by_position)
    assert_handed_off(replies[0])
    assert split == counts_in_one_engine(target, flag, requests)
    return split


def _has_no_loop(text):
    return len(set(itertools.pairwise(text))) == len(text) - 1


def _share(counts):
    drafted, accepted = (sum(map(sum, side)) for side in zip(*counts, strict=True))
    return accepted / drafted
