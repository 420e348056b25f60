"""Allowed tokens, bad words and the thinking budget, in the engine."""

import re
from dataclasses import replace

import pytest
from llguidance import LLMatcher

from splitserve.common.base.errors import InvalidRequestError
from splitserve.common.sampling.grammar import Grammar
from splitserve.common.sampling.params import Limits, SamplingParams
from splitserve.common.sampling.thinking_budget import ThinkingBudget
from tests.support.engines import generate, make_engine, random_prompt, run_in_loop, sequence_of

END = 2
A, B, C, D, X, Y = (ord(letter) - 30 for letter in "abcdxy")  # the tiny tokenizer's ids
PROMPT = [*random_prompt("rules", 20), A]
RULES = {"allowed_token_ids": frozenset([A, B, C]), "bad_word_ids": frozenset([(A, B), (C, C, C)])}


def budget(tokens, opener=b""):
    return ThinkingBudget(tokens, opener, b"xy", (X, Y), {D: b"d", X: b"x", Y: b"y"})


def letters(sequence):
    return "".join(chr(token + 30) for token in sequence.tokens[len(PROMPT) :] if token != END)


@pytest.fixture(scope="module")
def engine(tiny):
    return make_engine(tiny)


def guided(engine, pattern, **options):
    grammar = Grammar(engine.info.vocabulary, LLMatcher.grammar_from_regex(pattern), (END,), "form")
    params = SamplingParams(40, stop_token_ids=frozenset([END]), **options)
    engine.add(sequence := sequence_of(PROMPT, params, grammar=grammar))
    while engine.step().chunks:
        pass
    return sequence


def test_exactly_the_bad_words_are_never_generated(engine):
    requests = [(PROMPT, SamplingParams(40, 50, seed=seed, **RULES)) for seed in range(16)]
    texts = list(map(letters, generate(engine, requests)))
    seen = {text[at : at + 3] for text in texts for at in range(38)}
    every = {a + b + c for a in "abc" for b in "abc" for c in "abc"}
    assert seen == {three for three in every if not re.search("ab|ccc", three)}
    assert any(text.startswith("b") for text in texts), "the prompt is no part of a word"


@pytest.mark.parametrize(
    ("thinking", "written", "text"),
    [
        (budget(0), "", "xyaaaaaa"),
        (budget(3), "", "aaaxyaaa"),
        (budget(3), "aaax", "aaaxyaaa"),
        (budget(3), "xy", "xyaaaaaa"),
        (budget(2), "ax", "axyaaaaa"),
        (budget(2, b"dd"), "dd", "ddaaxyaa"),
        (budget(2, b"dd"), "add", "addaaaaa"),
    ],
)
def test_thinking_is_closed_once_when_its_budget_is_spent(engine, thinking, written, text):
    params = SamplingParams(8, allowed_token_ids=frozenset([A]), thinking_budget=thinking)
    choices = {0: [ord(letter) - 30 for letter in written]}
    engine.add(sequence := sequence_of(PROMPT, params, choices=choices))
    while engine.step().chunks:
        pass
    assert letters(sequence) == text


@pytest.mark.anyio
async def test_the_rules_give_the_same_bits_with_speculation_overlap_and_failover(tiny, engine):
    usual = SamplingParams(40, 3, logprobs=1, **RULES)
    requests = [(PROMPT, replace(usual, seed=n, thinking_budget=budget(9 + n))) for n in range(6)]
    plain = generate(engine, requests)
    assert [letters(one).index("xy") for one in plain] == list(range(9, 15))
    drafting = make_engine(tiny, speculate="ngram", speculate_always=True, speculate_tokens=4)
    drafted = generate(drafting, requests)
    assert any(sum(one.counters.drafts.accepted) for one in drafted)
    overlapped = await run_in_loop(make_engine(tiny, overlap_steps="on"), requests)
    for others in (drafted, overlapped):
        assert [one.output.samples for one in others] == [one.output.samples for one in plain]
    for count in range(7, 14):
        choices = {0: plain[0].tokens[len(PROMPT) :][:count]}
        engine.add(resumed := sequence_of(*requests[0], choices=choices))
        while engine.step().chunks:
            pass
        assert resumed.output.samples == plain[0].output.samples[count:]


def test_the_rules_narrow_a_grammar_and_let_it_end(engine):
    sequence = guided(engine, "[a-z]{30}", temperature=50, **RULES)
    assert re.fullmatch("(?!.*(ab|ccc))[abc]{30}", letters(sequence))
    assert sequence.output.finish_reason == "stop"


def test_the_end_of_thinking_waits_until_the_grammar_allows_it(engine):
    only = {"allowed_token_ids": frozenset([A, B]), "thinking_budget": budget(1)}
    assert re.fullmatch("[ab]{4}xy[ab]", letters(guided(engine, "[a-c]{4,}[x-z]+[ab]", **only)))


@pytest.mark.parametrize(
    ("pattern", "field"), [("[ac][de]", "allowed_token_ids"), ("[ad][bd]", "bad_words")]
)
def test_a_grammar_that_the_rules_leave_no_token_fails_by_their_name(engine, pattern, field):
    error = guided(engine, pattern, **RULES).output.error
    assert (type(error), error.field) == (InvalidRequestError, field)


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"allowed_token_ids": frozenset([9])}, "allowed_token_ids"),
        ({"bad_word_ids": frozenset([(1, 9)])}, "bad_words"),
        ({"bad_word_ids": frozenset((token,) for token in range(9))}, "bad_words"),
        ({"allowed_token_ids": frozenset([1]), "bad_word_ids": frozenset([(1, 1)])}, "bad_words"),
        ({"allowed_token_ids": frozenset([END]), "min_tokens": 1}, "min_tokens"),
    ],
)
def test_rules_that_could_leave_no_token_are_refused(options, field):
    params = SamplingParams(5, stop_token_ids=frozenset([END]), **options)
    with pytest.raises(InvalidRequestError) as raised:
        Limits(9, 99, 99).check_sampling([1], params)
    assert raised.value.field == field
