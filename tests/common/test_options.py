"""Sampling options in the engine, against what `transformers` and plain arithmetic give."""

import itertools
import json
import re
import threading
from dataclasses import replace

import pytest
import torch
from llguidance import LLMatcher
from transformers import AutoModelForCausalLM, AutoTokenizer

from splitserve.common.base.errors import InvalidRequestError
from splitserve.common.base.tasks import alongside
from splitserve.common.engine.loop import EngineLoop
from splitserve.common.sampling.grammar import Grammar
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.scheduler.request import EngineRequest
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import generate, make_engine, random_prompt, samples_of, sequence_of

PROMPT = random_prompt("options", 37)
END = 2


@pytest.fixture(scope="module")
def engine(tiny):
    return make_engine(tiny, max_batch_tokens=20)


@pytest.fixture(scope="module")
def logits_of(tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    return torch.no_grad()(lambda tokens: model(torch.tensor([tokens])).logits[0])


def run(engine, first):
    choices = [first, *first.siblings]
    engine.add(first)
    while not all(choice.finished for choice in choices):
        engine.step()
    while engine.step().chunks:
        pass
    assert not any(pool.held for pool in engine.scheduler.cache.pools)
    return choices


def guided(engine, definition):
    return Grammar(engine.info.vocabulary, definition, (END,), "form")


PENALISED = [
    {"presence_penalty": 1.5},
    {"frequency_penalty": -0.7},
    {"repetition_penalty": 1.8},
    {"repetition_penalty": 0.5, "frequency_penalty": 0.3, "logit_bias": {PROMPT[0]: 2, 9: -100}},
]


@pytest.mark.parametrize("options", PENALISED)
def test_penalties_and_biases_follow_their_formulas(engine, logits_of, options):
    params = SamplingParams(24, temperature=0, logprobs=0, **options)
    [sequence] = generate(engine, [(PROMPT, params)])
    for step, raw in enumerate(logits_of(sequence.tokens)[len(PROMPT) - 1 : -1]):
        logits, output = raw.clone(), sequence.tokens[len(PROMPT) :][:step]
        for token in set(PROMPT + output):
            logits[token] *= params.repetition_penalty ** (-1 if logits[token] > 0 else 1)
        for token in set(output):
            logits[token] -= params.presence_penalty + params.frequency_penalty * output.count(
                token
            )
        for token, bias in params.logit_bias.items():
            logits[token] += bias
        sample = sequence.output.samples[step]
        assert sample.token == logits.argmax()
        assert sample.logprob == pytest.approx(float(raw.log_softmax(0)[sample.token]), abs=1e-3)


def test_min_p_keeps_exactly_the_tokens_that_are_likely_enough(engine, logits_of):
    probabilities = (logits_of(PROMPT)[-1] / 2).softmax(0)
    best = probabilities.topk(5)
    min_p = float((best.values[3] + best.values[4]) / 2 / best.values[0])
    choices = run(engine, sequence_of(PROMPT, SamplingParams(1, temperature=2, min_p=min_p), 100))
    assert {choice.tokens[-1] for choice in choices} == set(best.indices[:4].tolist())


def test_no_stop_token_comes_before_min_tokens(engine):
    params = SamplingParams(9, stop_token_ids=frozenset([7]), logit_bias={7: 100}, min_tokens=4)
    [sequence] = generate(engine, [(PROMPT, params)])
    assert (sequence.tokens[len(PROMPT) :].index(7), sequence.output.finish_reason) == (4, "stop")


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_a_prompt_is_scored_cold_and_warm_in_few_rows(tiny, logits_of, max_tokens):
    engine, prompt = make_engine(tiny), random_prompt("scores", 300)
    expected = logits_of(prompt)[:-1].log_softmax(1)
    for _ in range(2):
        engine.add(sequence := sequence_of(prompt, SamplingParams(max_tokens, prompt_logprobs=2)))
        while not sequence.finished:
            assert engine.step().logit_rows <= 129
        assert ([score.token for score in sequence.output.scores], sequence.generated) == (
            prompt[1:],
            max_tokens,
        )
        for score, row in zip(sequence.output.scores, expected, strict=True):
            assert score.logprob == pytest.approx(float(row[score.token]), abs=1e-3)
            assert [value for _, value in score.top] == pytest.approx(
                row.topk(2).values.tolist(), abs=1e-3
            )


@pytest.mark.parametrize("name", ["llama", "nemotron_h"])
def test_every_option_gives_the_same_bits_however_the_engine_runs(tmp_path, name):
    """Choices that branch, overlapped steps, preemption, the host tier and resumption."""
    folder = save_tiny_checkpoint(tmp_path, name)
    params = SamplingParams(30, seed=5, logprobs=1, min_p=0.001, **PENALISED[-1])
    plain = make_engine(folder)
    letters = LLMatcher.grammar_from_regex("[a-z ]{300}")
    tight = {"kv_cache_gb": 6.5 * plain.info.group_bytes[0] / 2**30, "state_cache_gb": 0.001}
    others = [
        make_engine(folder, **settings)
        for settings in [tight, tight | {"host_cache_gb": 0.01}, {"max_running": 2}]
    ]
    for definition in [None, letters]:
        grammar = definition and guided(plain, definition)
        alone = [
            run(plain, sequence_of(PROMPT, params, choices={choice: []}, grammar=grammar))[
                0
            ].output.samples
            for choice in range(3)
        ]
        assert len({tuple(samples) for samples in alone}) == 3
        for engine in [plain, *others]:
            choices = run(engine, sequence_of(PROMPT, params, 3, grammar=grammar))
            assert [choice.output.samples for choice in choices] == alone
        tokens = [sample.token for sample in alone[1][:11]]
        resumed = sequence_of(PROMPT, params, choices={1: tokens}, grammar=grammar)
        assert run(others[-1], resumed)[0].output.samples == alone[1][11:]
    assert others[0].scheduler.totals.preemptions
    assert others[1].scheduler.cache.pools[0].host.cached


@pytest.mark.anyio
async def test_penalties_count_a_token_that_the_host_has_not_seen(tiny, engine):
    params = SamplingParams(30, seed=1, logprobs=0, frequency_penalty=-2, repetition_penalty=0.7)
    loop = EngineLoop(make_engine(tiny, overlap_steps="on"), 60, 60)
    async with alongside(loop.run()):
        with loop.submit(EngineRequest(PROMPT, params, choices={0: [], 1: []})) as handle:
            samples = await samples_of(handle)
    expected = run(engine, sequence_of(PROMPT, params, 2))
    assert samples == [choice.output.samples for choice in expected]


def test_output_follows_a_grammar_to_its_end(tiny, engine):
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}
    compact = {"whitespace_flexible": False}
    params = SamplingParams(99, stop_token_ids=frozenset([END]))
    for definition, holds in [
        (LLMatcher.grammar_from_regex("[0-9]{3}-(x|é)"), re.compile("[0-9]{3}-(x|é)").fullmatch),
        (LLMatcher.grammar_from_json_schema(schema, compact), lambda t: len(json.loads(t)) > 1),
    ]:
        for choice in run(
            engine, sequence_of(PROMPT, params, 4, grammar=guided(engine, definition))
        ):
            assert choice.output.finish_reason == "stop"
            assert holds(tokenizer.decode(choice.tokens[len(PROMPT) : -1]))


def test_a_bad_grammar_fails_its_own_request_alone(engine):
    engine.add(other := sequence_of(PROMPT, SamplingParams(5)))
    [bad] = run(
        engine, sequence_of(PROMPT, SamplingParams(5), grammar=guided(engine, "start: nope"))
    )
    assert (type(bad.output.error), bad.output.error.field) == (InvalidRequestError, "form")
    assert other.output.finish_reason == "length"


@pytest.mark.anyio
async def test_a_grammar_that_stalls_holds_up_no_other_request(tiny, engine, monkeypatch):
    definition, params = LLMatcher.grammar_from_regex("[a-z]{200}"), SamplingParams(20, seed=3)
    [expected] = run(engine, sequence_of(PROMPT, params, grammar=guided(engine, definition)))
    grammar, go_on = guided(engine, definition), threading.Event()
    next_tokens, masks = grammar.next_tokens, itertools.count()
    monkeypatch.setattr(
        grammar,
        "next_tokens",
        lambda matcher: (next(masks) != 3 or go_on.wait(60)) and next_tokens(matcher),
    )
    loop, samples = EngineLoop(make_engine(tiny), 60, 60), []
    async with alongside(loop.run()):
        with loop.submit(EngineRequest(PROMPT, params, grammar=grammar)) as slow:
            async for event in slow:
                samples += event.samples
                if len(samples) == 3:
                    with loop.submit(EngineRequest(PROMPT, replace(params, seed=4))) as other:
                        await samples_of(other)
                    assert slow._first.generated == 3
                    go_on.set()
    assert go_on.is_set()
    assert samples == expected.output.samples
