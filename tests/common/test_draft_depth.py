"""The choice of depth on machines whose costs are known, and the n-gram lookup."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.common.speculation.acceptance import AcceptanceRates
from splitserve.common.speculation.depth import Candidate, DepthPolicy
from splitserve.common.speculation.ngram import look_up


def memory_bound(rows):
    """Rows are nearly free up to the tenth."""
    return max(1 + 0.02 * rows, 0.12 * rows)


def depths_over_time(chances, pass_cost=0.0, steps=60, slowdown=lambda _: 1, **candidate):
    policy, depths, history = DepthPolicy(), [0] * len(chances), []
    policy.record_prefill(100, 4)
    for step in range(steps):
        rows = len(chances) + sum(depths)
        policy.record_step(rows, memory_bound(rows) * slowdown(step))
        depths = policy.choose([Candidate(chance, 8, **candidate) for chance in chances], 128)
        for place in range(max(depths) * bool(pass_cost)):
            policy.record_pass(sum(depth > place for depth in depths), pass_cost * slowdown(step))
        history.append(depths)
    return history


def test_depth_follows_acceptance():
    depths = [depths_over_time([chance], 0.15)[-1][0] for chance in (0.05, 0.4, 0.7, 0.97)]
    assert depths == [0, 1, 3, 8]


def test_depth_falls_to_none_as_the_batch_grows():
    assert [max(depths_over_time([0.7] * size)[-1]) for size in (1, 4, 16)] == [8, 2, 0]


def test_a_request_that_copies_drafts_beside_those_that_chat():
    assert depths_over_time([0.1, 0.95, 0.1])[-1] == [0, 8, 0]


def test_finding_out_that_drafts_do_not_pay_takes_a_few_small_steps():
    history = depths_over_time([0.7] * 16, pass_cost=0.8, steps=900)
    assert sum(map(sum, history)) <= 2 * 17


def test_a_machine_that_slows_down_keeps_its_depth():
    history = depths_over_time([0.7], 0.15, steps=300, slowdown=lambda step: 1 + (step > 100))
    assert history[100] == history[-1] == [3]


@pytest.mark.parametrize("hiccup", [0.6, 1.5])
def test_uneven_timings_leave_the_depth_alone_however_long_it_runs(hiccup):
    policy, rng = DepthPolicy(), random.Random(0)
    for step in range(20_000):
        policy.record_step(1, rng.lognormvariate(0, 0.03) * (1 if step % 10 else hiccup))
    assert 0.5 < policy._unit < 2
    assert policy.choose([Candidate(0.9, 8)], 128) == [2]  # as far as it dares at first


def test_passes_that_recorded_their_programs_do_not_put_a_good_drafter_to_rest():
    policy = DepthPolicy()
    for rows in (1, 1, 2, 2):
        policy.record_step(rows, memory_bound(rows))
    for seconds in (1.5, 1.5, 0.3, 0.3, 0.3, 0.3):
        policy.record_pass(1, seconds)
        assert policy.choose([Candidate(0.7, 8)], 128) != [0]


def test_a_drafter_that_is_far_behind_stays_at_rest():
    assert depths_over_time([0.7], 0.15, backlog=50)[-1] != [0]
    assert depths_over_time([0.7], 0.15, backlog=50_000)[-1] == [0]
    assert depths_over_time([0.7], 0.15, backlog=50, left=1)[-1] == [0]


@given(
    st.lists(st.builds(Candidate, st.floats(0, 1), st.integers(0, 9), st.integers(0, 99))),
    st.lists(st.tuples(st.integers(1, 200), st.floats(1e-6, 10))),
    st.integers(0, 20),
)
def test_depths_stay_within_every_limit(candidates, steps, budget):
    policy = DepthPolicy()
    for step in steps * 2:
        policy.record_step(*step)
    depths = policy.choose(candidates, budget)
    assert sum(depths) <= budget
    assert all(0 <= depth <= one.max_depth for depth, one in zip(depths, candidates, strict=True))


def test_odds_count_up_to_the_first_wrong_token_and_fade_back_to_the_prior():
    odds = AcceptanceRates()
    odds.add(0, [1, 2, 3, 4], [1, 2, 9, 4])
    assert (odds.estimate(0, prior=0), odds.estimate(1, prior=0.5)) == (2 / 6, 0.5)
    odds.decay(1e-9)
    assert odds.estimate(0, prior=0.7) == pytest.approx(0.7)


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("a", (0, "")),
        ("abc", (0, "")),
        ("abcXYZW-bcQ-abc", (3, "XYZW")),
        ("a1a2345a", (1, "2345")),
        ("xabab", (2, "abab")),
        ("aa", (1, "aaaa")),
    ],
)
def test_the_longest_and_then_the_latest_match_is_followed(text, found):
    assert look_up(text, 4) == found


@given(st.text("ab\ud800\U0003ffff", min_size=1), st.integers(0, 9))
def test_a_guess_begins_with_what_has_followed_the_same_ending(text, count):
    matched, following = look_up(text, count)
    assert bool(matched) == (text[-1] in text[:-1])
    assert len(following) == count * bool(matched)
    assert not matched or text[-matched:] + following[:1] in text
