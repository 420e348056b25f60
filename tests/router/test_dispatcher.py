"""Requests count from the moment they are sent, and leave nothing behind."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.common.cache.namespace import CacheNamespace
from splitserve.router.routing.dispatcher import CLAIM_SECONDS, Dispatcher
from splitserve.router.routing.hashes import BlockHashes
from splitserve.router.routing.types import Lengths, Load, RoutingRules, Speed
from tests.support.routing import BLOCK, profile

PREFIX = list(range(20 * BLOCK))


class Routing:
    def __init__(self, prefill, decode, disagg="always", **changes):
        self.dispatcher = Dispatcher(RoutingRules(disagg=disagg))
        roles = ["prefill"] * prefill + ["decode"] * decode
        self.replicas = [
            self.dispatcher.join(str(number), profile(role, **changes))
            for number, role in enumerate(roles)
        ]
        for replica in self.replicas:
            replica.speed = Speed(1000, 1e9)

    def send(self, prompt, now=0):
        blocks = BlockHashes(prompt, CacheNamespace())
        return self.dispatcher.dispatch(Lengths(len(prompt)), blocks, self.replicas, now)

    def serve(self, prompt, reply=(1,), now=0):
        reservation = self.send(prompt, now)
        reservation.advance(reply, now)
        reservation.close(now)
        return reservation.decision

    def hits(self, prompt):
        caches = [replica.cache for replica in self.replicas]
        return self.dispatcher.index.look_up(BlockHashes(prompt, CacheNamespace()), caches)


@pytest.mark.parametrize("token_bytes", [100, 10**7], ids=["movable", "immovable"])
@pytest.mark.parametrize("earlier", [0, 1, 50])
@pytest.mark.parametrize("overlapping", [False, True])
@pytest.mark.parametrize("own_tokens", [0, 1, 40])
def test_a_herd_with_one_prefix_is_spread(token_bytes, earlier, overlapping, own_tokens):
    routing = Routing(2, 1, token_bytes=token_bytes)
    for number in range(earlier):
        routing.serve(PREFIX if earlier == 1 else [number] * 99)
    prompts = [PREFIX + [number] * own_tokens for number in range(32)]
    choices = [routing.send(p).decision if overlapping else routing.serve(p) for p in prompts]
    counts = Counter(decision.prefill.name for decision in choices)
    assert 8 <= counts["0"] <= 24


@pytest.mark.parametrize(("prefill", "decode"), [(4, 1), (0, 4)])
def test_a_shared_first_block_does_not_draw_a_quiet_fleet_to_one_worker(prefill, decode):
    routing = Routing(prefill, decode)
    choices = [routing.serve(PREFIX[:BLOCK] + [number] * 99) for number in range(200)]
    assert max(Counter(decision.prompt_worker.name for decision in choices).values()) <= 60


def test_a_prompt_counts_when_sent_can_be_lent_once_computed_and_lapses_without_an_event():
    routing, longer = Routing(1, 1), [*PREFIX, 5, 6]
    reservation = routing.send([*PREFIX, 5])
    assert routing.hits(longer) == [(0, len(PREFIX), 0)] * 2
    reservation.advance([1], now=10)
    assert routing.hits(longer) == [(len(PREFIX),) * 3] * 2
    routing.send([9], now=10 + CLAIM_SECONDS)
    assert routing.hits(longer) == [(0, 0, 0)] * 2


def test_once_events_confirm_a_prompt_they_alone_count():
    routing, prompt = Routing(0, 1), [*PREFIX, 5]
    routing.serve(prompt)
    cache = routing.replicas[0].cache
    cache.replace([BlockHashes(prompt, CacheNamespace()).reusable(BLOCK)])
    cache.settle_claims()
    cache.replace()
    assert routing.hits(prompt) == [(0, 0, 0)]


@pytest.mark.parametrize("state_bytes", [0, 1000])
def test_the_next_turn_borrows_a_reply_before_any_event(state_bytes):
    routing, reply = Routing(2, 2, state_bytes=state_bytes), [7] * (3 * BLOCK)
    first = routing.serve(PREFIX, reply)
    second = routing.serve([*PREFIX, *reply, 8, 9])
    assert second.lender.name == first.decode.name
    # The reply's last token was sampled and never computed.
    assert second.lender.hit.usable == len(PREFIX) + 2 * BLOCK


def test_a_hybrid_prompt_just_sent_counts_only_at_its_state_snapshot():
    routing = Routing(0, 1, state_bytes=1000)
    routing.serve([*PREFIX, 5])
    assert routing.hits(PREFIX[:100] + [0] * 300) == [(0, 0, 96)]


@pytest.mark.parametrize(("window", "received"), [(3 * BLOCK, 0), (30 * BLOCK, 96)])
def test_a_part_of_a_windowed_prompt_counts_only_where_its_window_has_been(window, received):
    routing = Routing(1, 1, window=window)
    routing.serve([*PREFIX, 5])
    assert [hit.usable for hit in routing.hits(PREFIX[:100] + [0] * 300)] == [96, received]
    assert [hit.usable for hit in routing.hits([*PREFIX, 6])] == [len(PREFIX)] * 2


def test_a_decode_worker_is_not_credited_with_pages_of_a_narrower_dtype():
    routing = Routing(1, 1)
    routing.replicas[1].profile = profile("decode", precision=8)
    routing.serve([*PREFIX, 5])
    assert [hit.usable for hit in routing.hits([*PREFIX, 5])] == [len(PREFIX), 0]


def test_reported_load_beyond_our_own_is_other_routers():
    routing = Routing(0, 1)
    [replica] = routing.replicas
    replica.expect_report()
    routing.serve(PREFIX)
    replica.report(Load(1, 0, 999))
    assert replica.others == Load()
    routing.send([1] * 10)
    replica.expect_report()
    replica.report(Load(3, 110, 510))
    assert replica.others == Load(2, 100, 500)


@given(st.lists(st.tuples(st.integers(1, 80), st.integers(0, 3)), max_size=12), st.randoms())
def test_however_requests_end_no_load_or_claim_is_left(requests, rng):
    routing = Routing(2, 2, disagg="auto")
    reservations = [(routing.send(PREFIX[:length]), steps) for length, steps in requests]
    assert sum(replica.ours.requests for replica in routing.replicas[2:]) == len(requests)
    rng.shuffle(reservations)
    for reservation, steps in reservations:
        for _ in range(steps):
            reservation.advance([1] * 9, now=0)
        reservation.close(now=0)
    routing.send([1], now=CLAIM_SECONDS).close(now=CLAIM_SECONDS)
    assert [(replica.ours, replica.cache.claims) for replica in routing.replicas] == [
        (Load(), set())
    ] * 4
