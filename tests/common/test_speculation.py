"""Speculation in one engine: it changes how many steps a reply takes, and nothing else."""

import itertools
import json
from dataclasses import replace
from functools import cache

import pytest
from llguidance import LLMatcher

from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Span
from splitserve.common.sampling.grammar import Grammar
from splitserve.common.sampling.params import SamplingParams
from tests.support.checkpoints import copy_with, save_tiny_checkpoint
from tests.support.engines import generate, make_engine, random_prompt, run_in_loop, sequence_of
from tests.support.simulation import Simulation
from tests.support.speculation import REQUESTS, assert_some_right_and_some_wrong

# By default, each proposer with one family. The Mistral has a narrow window in every layer.
QUICK = {"ngram": "nemotron_h", "draft": "llama", "eagle3": "mistral", "mtp": "qwen3_next+mtp"}
TARGETS = dict.fromkeys(QUICK, ("llama", "nemotron_h", "mistral"))
TARGETS["ngram"] += ("qwen3_5_text", "lfm2")
TARGETS["draft"] += ("gemma4_text", "llama4_text", "gpt_oss")
TARGETS["eagle3"] += ("gemma4_text", "llama4_text", "qwen3_5_text")
TARGETS["mtp"] = "qwen3_next+mtp", "nemotron_h+mtp", "deepseek_v3+mtp"
every_pair = pytest.mark.parametrize(
    ("kind", "family"),
    [
        pytest.param(kind, family, marks=[pytest.mark.slow] * (family != QUICK[kind]))
        for kind in QUICK
        for family in TARGETS[kind]
    ],
)
ALWAYS = {"speculate_always": True, "speculate_tokens": 4}


def results(sequences):
    return [(sequence.output.samples, sequence.output.finish_reason) for sequence in sequences]


def counts(sequences):
    return [(s.counters.drafts.drafted, s.counters.drafts.accepted) for s in sequences]


def run(engine, first):
    choices = [first, *first.siblings]
    engine.add(first)
    while not all(choice.finished for choice in choices):
        engine.step()
    assert not any(pool.held for pool in engine.scheduler.cache.pools)
    return choices


@cache
def plain_results(target):
    sequences = generate(make_engine(target), REQUESTS)
    assert {sequence.output.finish_reason for sequence in sequences} == {"stop", "length"}
    return results(sequences)


@pytest.fixture
def plain(models, family):
    return plain_results(models.target(family))


@every_pair
@pytest.mark.parametrize(
    "settings",
    [
        ALWAYS,
        ALWAYS | {"block_size": 3, "max_batch_tokens": 25, "pad_steps": True},
        {},
    ],
    ids=["always", "small-steps", "adaptive"],
)
def test_tokens_and_logprobs_are_bit_identical(models, family, plain, kind, settings):
    engine = make_engine(models.target(family), speculate=models.flag(kind, family), **settings)
    cold = generate(engine, REQUESTS)
    assert results(cold) == plain
    assert results(generate(engine, REQUESTS)) == plain
    if settings:
        assert_some_right_and_some_wrong(counts(cold))


@pytest.mark.anyio
@every_pair
async def test_steps_overlap_whenever_nothing_is_drafted_and_no_bit_changes(
    models, family, plain, kind, monkeypatch
):
    flags = {"speculate": models.flag(kind, family), "overlap_steps": "on", "pad_steps": True}
    engine = make_engine(models.target(family), **flags)
    launch, depths, ran_ahead = engine.runner.launch, itertools.cycle([0] * 5 + [4] * 4), []

    def choose(candidates, _):
        depth = next(depths)
        return [min(depth, candidate.max_depth) for candidate in candidates]

    def watching(chunks, *rest):
        ran_ahead.append(any(chunk.tokens[0] < 0 for chunk in chunks))
        return launch(chunks, *rest)

    monkeypatch.setattr(engine.speculator.policy, "choose", choose)
    monkeypatch.setattr(engine.runner, "launch", watching)
    sequences = await run_in_loop(engine, REQUESTS)
    assert results(sequences) == plain
    assert_some_right_and_some_wrong(counts(sequences))
    assert 0.2 < sum(ran_ahead) / len(ran_ahead) < 0.8


@pytest.mark.anyio
async def test_a_drafter_knows_the_tokens_that_steps_ran_ahead_on(tiny, monkeypatch):
    engine = make_engine(tiny, speculate=f"draft:{tiny}", overlap_steps="on")
    depths = itertools.cycle([0] * 4 + [3] * 3)

    def choose(candidates, _):
        return [min(next(depths), candidate.max_depth) for candidate in candidates]

    monkeypatch.setattr(engine.speculator.policy, "choose", choose)
    params = SamplingParams(90, seed=3, presence_penalty=1.5)
    [(drafted, accepted)] = counts(await run_in_loop(engine, [([4, 5], params)]))
    assert drafted == accepted
    assert drafted[0] > 5


@every_pair
@pytest.mark.parametrize("host_cache_gb", [None, 0.01])
def test_a_small_pool_changes_nothing(models, family, plain, kind, host_cache_gb):
    settings = ALWAYS | {"speculate": models.flag(kind, family), "host_cache_gb": host_cache_gb}
    settings["block_size"] = 4
    roomy = make_engine(models.target(family), **settings)
    block, *others = roomy.info.group_bytes
    if not roomy.info.layouts[0][-1].retention.paged:
        settings["state_cache_gb"] = 12.5 * others.pop() / 2**30
    settings["kv_cache_gb"] = (30.5 * block + 20 * sum(others)) / 2**30
    engine = make_engine(models.target(family), **settings)
    sequences = [sequence_of(*request) for request in REQUESTS]
    for sequence in sequences:
        engine.add(sequence)
    while not sequences[0].counters.drafts.drafted:
        engine.step()
    # A window stops growing, so only an urgent request is sure to preempt.
    engine.add(sequence_of(*REQUESTS[-1], priority=-1))
    generate(engine, [])
    assert sum(sequence.counters.preemptions for sequence in sequences)
    assert results(sequences) == plain


@every_pair
def test_no_rejected_token_reaches_the_prefix_cache(models, family, kind):
    target, replies = models.target(family), []
    for settings in ({}, ALWAYS | {"speculate": models.flag(kind, family)}):
        engine = make_engine(target, block_size=2, **settings)
        turns = [([*s.tokens, 11], s.request.sampling) for s in generate(engine, REQUESTS[:6])]
        second = generate(engine, turns)
        assert all(s.counters.cached_tokens >= s.prompt_length - 4 for s in second)
        replies.append(results(second))
    assert replies[0] == replies[1]


@pytest.mark.parametrize(
    ("family", "temperature"),
    [
        *[("llama", 0), ("llama", 1), ("mistral", 1), ("gemma4_text", 1)],
        pytest.param("llama4_text", 1, marks=pytest.mark.slow),
    ],
)
def test_a_model_that_drafts_for_itself_is_always_right(models, family, temperature):
    """So the drafter draws with the target's random numbers and penalties, and in its window."""
    target = models.target(family)
    engine = make_engine(target, speculate=f"draft:{target}", **ALWAYS)
    params = SamplingParams(42, temperature, top_p=0.9, seed=3, presence_penalty=1.5)
    first = sequence_of(random_prompt(0, 30), params, n=2)
    assert counts(run(engine, first)) == [([8] * 4, [8] * 4)] * 2


@pytest.mark.parametrize("end", ["stop", "length"])
def test_a_reply_may_end_anywhere_in_a_draft(tiny, end):
    engine = make_engine(tiny, speculate=f"draft:{tiny}", **ALWAYS)
    params = SamplingParams(12, seed=1, logprobs=1, presence_penalty=2, temperature=3)
    [whole] = generate(make_engine(tiny), [([4, 5], params)])
    assert len(set(whole.tokens[2:])) == 12
    for count, last in enumerate(whole.tokens[2:], 1):
        limit = {"max_tokens": count} if end == "length" else {"stop_token_ids": frozenset([last])}
        cut = generate(engine, [([4, 5], replace(params, **limit))])
        assert results(cut) == [(whole.output.samples[:count], end)]


@every_pair
def test_grammars_choices_and_prompt_scores_are_unchanged(models, family, kind):
    replies, params = [], replace(REQUESTS[1][1], max_tokens=40, stop_token_ids=frozenset([2]))
    for settings in ({}, ALWAYS | {"speculate": models.flag(kind, family)}):
        engine = make_engine(models.target(family), **settings)
        # The biased tokens are #, % and '.
        definition = LLMatcher.grammar_from_regex("([#%]{3}'){6}")
        grammar = Grammar(engine.info.vocabulary, definition, (2,), "regex")
        first = sequence_of([4] * 21, replace(params, prompt_logprobs=1), n=12, grammar=grammar)
        choices = run(engine, first)
        assert [choice.generated for choice in choices] == [25] * 12
        replies.append((results(choices), first.output.scores))
    assert replies[0] == replies[1]
    assert_some_right_and_some_wrong(counts(choices))


@pytest.mark.parametrize("kind", ["draft", "eagle3"])
def test_a_drafter_that_has_rested_catches_up_and_guesses_the_same(models, kind, monkeypatch):
    guesses, (prompt, params) = [], REQUESTS[5]
    for rests in (False, True):
        engine = make_engine(
            models.target("llama"), speculate=models.flag(kind), max_batch_tokens=40
        )
        sequence = sequence_of(prompt, replace(params, max_tokens=150))

        def choose(candidates, _, sequence=sequence, rests=rests):
            return [4 * (not rests or sequence.generated > 100) for _ in candidates]

        monkeypatch.setattr(engine.speculator.policy, "choose", choose)
        guesses.append(made := {})
        engine.add(sequence)
        while engine.step().chunks:
            made[len(sequence.tokens)] = engine.speculator.drafts(sequence)
            if rests and sequence.generated < 100:
                assert engine.scheduler.cache.watermark(sequence.cache.tables[0]) == len(prompt)
    both = [at for at in guesses[0] if guesses[1].get(at)]
    assert len(both) > 5
    assert all(guesses[0][at] == guesses[1][at] for at in both)


@pytest.mark.parametrize("route", ["hit", "host", "fork", "parked"])
def test_a_drafter_does_not_compute_again_what_the_cache_has(tiny, route, monkeypatch):
    engine = make_engine(tiny, speculate=f"draft:{tiny}", host_cache_gb=0.01, **ALWAYS)
    prompt, params, starts = random_prompt(0, 40), SamplingParams(12), []
    forward = engine.runners[1].forward

    def watching(chunks):
        starts.extend(chunk.start for chunk in chunks)
        return forward(chunks)

    monkeypatch.setattr(engine.runners[1], "forward", watching)
    engine.add(sequence_of(prompt, params, n=1 + (route == "fork")))
    engine.step()
    assert starts == [0]
    starts.clear()
    if route == "parked":
        engine.scheduler.suspended = True
        assert not engine.step().chunks
        engine.scheduler.suspended = False
    generate(engine, [])
    assert min(starts) == 40
    if route in ("hit", "host"):
        if route == "host":
            engine.scheduler.cache.pools[0].evict_all()
        generate(engine, [(prompt, params)])
        assert min(starts) == 32


@pytest.mark.parametrize("filled", [0, 7, 14, 20])
def test_a_transfer_says_how_far_a_drafter_has_got(filled):
    owner, reader = Simulation(block_size=4), Simulation(block_size=3)
    source, sink = owner.add([1] * 20, max_tokens=0), reader.add([1] * 20, handoff="always")
    owner.step()
    reader.step()
    owner.cache.raise_watermark(source.cache.tables[0], Span(0, filled))
    for part in (Span(0, 8), Span(8, 20)):
        reader.cache.receive(sink, part, 20, owner.cache.export(source, part))
    assert reader.cache.watermark(sink.cache.tables[0]) == filled
    with owner.cache.lend(sequence_of([1] * 20, None), first=6) as loan:
        assert loan.extents[0].watermark == min(max(filled, 4), loan.stop)


def test_a_draft_model_with_another_vocabulary_is_refused_with_both(tiny, tmp_path):
    larger = save_tiny_checkpoint(tmp_path / "larger", "llama", vocab_size=400)
    with pytest.raises(StartupError, match=r"vocabulary size is 400, and the target's is 331"):
        make_engine(tiny, speculate=f"draft:{larger}")

    model = json.loads((tiny / "tokenizer.json").read_text())["model"]
    model["vocab"]["a"], model["vocab"]["b"] = model["vocab"]["b"], model["vocab"]["a"]
    swapped = copy_with(tiny, tmp_path / "swapped", "tokenizer.json", model=model)
    with pytest.raises(StartupError, match=r"token \d+ is 'b', and the target's is 'a'"):
        make_engine(tiny, speculate=f"draft:{swapped}")


def test_what_cannot_draft_is_refused_with_the_reason(models, tiny):
    for setting, reason in [
        (f"draft:{models.target('nemotron_h')}", "recurrent states could not be taken back"),
        (models.flag("eagle3").replace("eagle3:", "draft:"), "Use eagle3:"),
        (f"eagle3:{tiny}", "lacks draft_vocab_size"),
        ("draft:./missing", "is not a folder"),
    ]:
        with pytest.raises(StartupError, match=f"^--speculate .*{reason}"):
            make_engine(tiny, speculate=setting)
    with pytest.raises(ValueError, match="ngram, mtp, draft:MODEL or eagle3:MODEL"):
        make_engine(tiny, speculate="draft:")


def test_a_paused_request_that_comes_back_with_drafts_stays_within_the_budget(tiny):
    engine = make_engine(tiny, speculate=f"draft:{tiny}", max_batch_tokens=32, **ALWAYS)
    engine.add(paused := sequence_of([4, 5], SamplingParams(50)))
    while not engine.speculator.drafts(paused):
        engine.step()
    engine.scheduler.suspended = True
    engine.step()
    engine.scheduler.suspended = False
    engine.add(sequence_of(random_prompt(0, 30), SamplingParams(1), priority=-1))
    step = engine.step()
    assert (step.tokens, step.chunks[paused].drafts) == (32, 4)


def test_drafts_leave_rows_for_a_prompt_that_is_scored(tiny):
    engine = make_engine(tiny, speculate=f"draft:{tiny}", speculate_always=True)
    for n in range(17):
        engine.add(sequence_of([4, n], SamplingParams(200)))
    while engine.step().tokens < 17 + 128:
        pass
    engine.add(scored := sequence_of(random_prompt(0, 20), SamplingParams(1, prompt_logprobs=0)))
    engine.step()
    assert scored.finished


def test_drafts_do_not_take_the_last_cached_mamba_states(models):
    target, flag = models.target("nemotron_h"), models.flag("draft", "nemotron_h")
    gb = 8.5 * make_engine(target).info.group_bytes[-1] / 2**30
    engine = make_engine(target, speculate=flag, speculate_always=True, state_cache_gb=gb)
    repeated = random_prompt(0, 40), SamplingParams(1)
    generate(engine, [repeated])
    [other] = generate(engine, [([4, 5], SamplingParams(12))])
    assert other.counters.drafts.drafted
    assert generate(engine, [repeated])[0].counters.cached_tokens == 32
