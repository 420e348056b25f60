import copy
from collections import Counter
from dataclasses import astuple
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.common.wire.handshake import Versions
from splitserve.router.routing.costs import pooled_speeds, transfer_time
from splitserve.router.routing.policy import choose
from splitserve.router.routing.types import (
    Candidate,
    Disagg,
    Hit,
    Lengths,
    Load,
    Policy,
    RoutingRules,
    Speed,
)
from tests.support.routing import profile

JOB = Lengths(prompt_tokens=1000, max_tokens=10)
SPEED = Speed(prompt_tokens=1000, read_bytes=1e9)
IMMOVABLE = {"token_bytes": 10**7}


def worker(name, cached=0, load=(), recent=0, **changes):
    """Names that start with p are prefill workers."""
    role = "prefill" if name.startswith("p") else "decode"
    hit = cached if isinstance(cached, Hit) else Hit(cached, cached, cached)
    return Candidate(name, profile(role, **changes), SPEED, Load(*load), hit, recent)


def route(*workers, lengths=JOB, turn=0, **rules):
    """The names of the decode worker, the one that computes, and the lender."""
    decision = choose(lengths, workers, RoutingRules(**rules), turn)
    return (
        decision.decode.name,
        decision.prompt_worker.name,
        decision.lender and decision.lender.name,
    )


@pytest.mark.parametrize("length", [1, 16, 17, 5000])
def test_an_idle_fleet_hands_off_a_new_prompt_however_short(length):
    assert route(worker("d"), worker("p"), lengths=Lengths(length)) == ("d", "p", None)


@pytest.mark.parametrize(
    ("kind", "tokens", "stored", "moved"),
    [
        ({}, 1000, 0, 1000 * 10),
        ({"state_bytes": 7}, 1000, 400, 600 * 10 + 7),
        ({"window": 65}, 1000, 990, 64 * 10),
        ({"window": 65}, 30, 0, 30 * 10),
    ],
)
def test_a_read_costs_only_the_bytes_that_it_moves(kind, tokens, stored, moved):
    owner = worker("p", token_bytes=10, **kind)
    assert transfer_time(worker("d"), owner, tokens, stored) == moved / SPEED.read_bytes


def test_the_prefill_worker_with_the_prefix_wins_until_its_queue_costs_more():
    def with_queue(tokens):
        warm = worker("p2", 800, (1, tokens), **IMMOVABLE)
        return route(worker("d"), worker("p1"), warm, disagg="always")[1:]

    assert with_queue(700) == ("p2", None)
    assert with_queue(900) == ("p1", None)


def test_a_prefix_is_moved_only_where_that_is_cheaper_than_computing_it():
    assert route(worker("d", 800), worker("p")) == ("d", "p", "d")
    assert route(worker("d", 800, **IMMOVABLE), worker("p")) == ("d", "p", None)
    assert route(worker("d", 800, state_bytes=10**9), worker("p")) == ("d", "p", None)


def test_a_less_precise_cache_does_not_lend():
    lenders = worker("d1", 800, precision=4), worker("d2", 400, precision=24)
    assert route(*lenders, worker("p", precision=8))[2] == "d2"


def test_a_prompt_still_on_its_way_attracts_but_is_not_borrowed():
    coming = Hit(usable=0, expected=992, stored=0)
    assert route(worker("d", coming), worker("p1"), worker("p2", coming)) == ("d", "p2", None)


def test_decode_computes_a_last_block_itself_with_prefill_on_standby():
    workers = [worker("d1"), worker("d2", 992), worker("p")]
    decision = choose(JOB, workers, RoutingRules(), 0)
    assert (decision.prompt_worker.name, decision.prefill.name) == ("d2", "p")
    assert route(*workers, disagg="always") == ("d2", "p", "d2")


def test_decode_computes_when_the_queue_costs_more_than_holding_up_its_streams():
    swamped = worker("p", load=(5, 5000))
    assert route(worker("d", load=(3,)), swamped)[1] == "d"
    assert route(worker("d", load=(5,)), swamped)[1] == "p"
    assert route(worker("d"), swamped, disagg="always")[1] == "p"


@pytest.mark.parametrize(
    ("streams", "limit", "computes"), [(3, 0.9, "p"), (3, 1.1, "d"), (0, 0.9, "d")]
)
def test_decode_holds_up_no_stream_for_longer_than_the_gap_limit(streams, limit, computes):
    workers = worker("d", load=(streams,)), worker("p", load=(5, 5000))
    assert route(*workers, gap_limit=limit)[1] == computes


def test_without_prefill_workers_decode_computes_and_borrows():
    assert route(worker("d1", 800, (50,)), worker("d2")) == ("d2", "d2", "d1")
    assert route(worker("d"), worker("p", 800), disagg="never") == ("d", "d", "p")


def test_decode_is_chosen_by_active_blocks_and_by_bytes_to_move():
    prefill = worker("p", 992)
    assert route(worker("d1", load=(1, 0, 9000)), worker("d2", load=(1, 0, 90)), prefill)[0] == "d2"
    assert route(worker("d1"), worker("d2", 800), prefill)[0] == "d2"


def test_a_worker_without_room_comes_last_whatever_it_has_cached():
    for cramped in ({"max_requests": 1}, {"pool_tokens": 1005}):
        warm = worker("d1", 992, (1, 0, 1000), **cramped)
        assert route(warm, worker("d2", precision=9))[0] == "d2"
        assert route(warm)[0] == "d1"


@pytest.mark.parametrize(("pool_tokens", "chosen"), [(128, "d1"), (112, "d2")])
def test_a_windowed_worker_needs_room_for_a_window_of_each_request(pool_tokens, chosen):
    warm = worker("d1", 992, (1, 0, 1000), window=65, pool_tokens=pool_tokens)
    assert route(warm, worker("d2", window=65, precision=9))[0] == chosen


def test_one_numerics_class_is_kept_only_where_that_costs_nothing():
    decode, other = worker("d", numerics="a"), worker("p1", numerics="b")
    assert route(decode, other, worker("p2", numerics="a"))[1] == "p2"
    assert route(decode, other, worker("p2", load=(1, 500), numerics="a"))[1] == "p1"


def test_a_worker_over_its_share_gives_way_but_not_to_a_much_longer_queue():
    decode, busy = worker("d"), worker("p1", 800, recent=15)
    assert route(decode, busy, worker("p2", recent=1)) == ("d", "p2", "p1")
    assert route(decode, busy, worker("p2", load=(1, 1100), recent=1))[1] == "p1"


def test_the_blind_policies_ignore_caches():
    workers = [
        worker("d"),
        worker("p1", 800, (2,)),
        worker("p2", load=(1,)),
        worker("p3", load=(3,)),
    ]

    def shares(policy):
        routes = [route(*workers, turn=turn, policy=policy) for turn in range(300)]
        assert {lender for *_, lender in routes} == {None}
        return Counter(prompt_worker for _, prompt_worker, _ in routes)

    assert shares("least-loaded") == {"p2": 300}
    assert shares("round-robin") == {"p1": 100, "p2": 100, "p3": 100}
    assert all(70 < shares("random")[name] < 130 for name in ("p1", "p2", "p3"))


def test_speeds_are_shared_within_a_kind_and_never_zero():
    fast, slow = profile("prefill", numerics="a"), profile("prefill", numerics="b")
    measured = [
        (fast, Speed(900, 0)),
        (fast, Speed()),
        (slow, Speed(100, 1)),
        (profile("decode"), Speed()),
    ]
    assert [speed.prompt_tokens for speed in pooled_speeds(measured)] == [900, 900, 100, 500]
    assert min(speed.read_bytes for speed in pooled_speeds(measured)) > 1e8
    assert all(pooled_speeds([(fast, Speed())])[0])


@st.composite
def situations(draw):
    lengths = Lengths(draw(st.integers(1, 300)), draw(st.none() | st.integers(1, 100)))
    workers = []
    for number in range(draw(st.integers(0, 7))):
        usable, more = sorted(draw(st.integers(0, lengths.prompt_tokens - 1)) for _ in range(2))
        workers.append(
            worker(
                draw(st.sampled_from("pd")) + str(number),
                Hit(usable, more, more),
                draw(st.tuples(st.integers(0, 3), st.integers(0, 999), st.integers(0, 999))),
                draw(st.floats(0, 30)),
                max_length=draw(st.sampled_from([100, 400])),
                max_requests=draw(st.integers(1, 4)),
                token_bytes=draw(st.sampled_from([0, 10**4, 10**7])),
                precision=draw(st.sampled_from([4, 8])),
                numerics=draw(st.sampled_from("ab")),
                versions=draw(st.sampled_from([Versions(1, 1), Versions(1, 2), Versions(2, 2)])),
            )
        )
    rules = RoutingRules(*(draw(st.sampled_from(get_args(kind))) for kind in (Policy, Disagg)))
    return lengths, workers, rules, draw(st.integers(0, 99))


@settings(max_examples=400)
@given(situations())
def test_any_choice_can_be_carried_out(situation):
    lengths, workers, rules, _ = situation
    length = lengths.prompt_tokens + (lengths.max_tokens or 1)
    able = [w for w in workers if w.profile.role == "decode" and length <= w.profile.max_length]
    decision = choose(*situation)
    assert (decision is None) == (not able)
    if decision is None:
        return
    assert decision.decode in (
        [w for w in able if w.load.requests < w.profile.max_requests] or able
    )
    if prefill := decision.prefill:
        assert (prefill.profile.role, rules.disagg != "never") == ("prefill", True)
        assert lengths.prompt_tokens < prefill.profile.max_length
        assert prefill.profile.speaks_with(decision.decode.profile)
    if rules.disagg == "always":
        assert (decision.prompt_worker is decision.decode) == all(
            w.profile.role == "decode"
            or lengths.prompt_tokens >= w.profile.max_length
            or not w.profile.speaks_with(decision.decode.profile)
            for w in workers
        )
    if lender := decision.lender:
        assert lender.hit.usable > decision.prompt_worker.hit.usable
        assert lender.profile.precision >= decision.prompt_worker.profile.precision
        assert lender.profile.speaks_with(decision.prompt_worker.profile)


@given(situations())
def test_a_choice_depends_on_its_arguments_alone_and_leaves_them_as_they_were(situation):
    def values(decision):
        return decision and astuple(decision)

    untouched = copy.deepcopy(situation)
    assert values(choose(*situation)) == values(choose(*copy.deepcopy(untouched)))
    assert list(map(astuple, situation[1])) == list(map(astuple, untouched[1]))
