"""Tenants share a worker by weight. Time is counted in steps of the real scheduler."""

import contextlib
import itertools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.common.base.errors import OverloadedError
from splitserve.common.base.shares import Share, has_room
from splitserve.common.sampling.params import Sample
from splitserve.common.scheduler.sequence import State
from splitserve.common.scheduler.step import ChunkOutput
from tests.common.test_fairness import advance, first_token, steps_until
from tests.support.simulation import EVENTS, Simulation, play

HEAVY, LIGHT = ("heavy", 1), ("light", 1)
NUMBERS = itertools.count(2)


def add(simulation, tenant, length, max_tokens=1, **options):
    return simulation.add([next(NUMBERS)] * length, max_tokens, tenant=tenant, **options)


def computed_by_tenant(simulation, steps):
    tokens = Counter()
    for _ in range(steps):
        for sequence, chunk in simulation.step().chunks.items():
            tokens[sequence.tenant] += len(chunk.tokens)
        simulation.end_transfers(succeed=True)
    return tokens


@pytest.mark.parametrize("max_tokens", [0, 1], ids=["exports", "local"])
@pytest.mark.parametrize("weight", [1, 3, 0.1])
def test_prompts_are_computed_by_weight_whatever_their_priority_and_number(weight, max_tokens):
    simulation = Simulation(blocks=400, budget=16, max_queue=1000)
    for _ in range(300):
        add(simulation, HEAVY, 24, max_tokens, priority=-5)
    for _ in range(100):
        add(simulation, ("other", weight), 40, max_tokens)
    advance(simulation, 50)
    tokens = computed_by_tenant(simulation, 220)
    assert tokens["other"] / tokens["heavy"] == pytest.approx(weight, rel=0.15)


@pytest.mark.parametrize(
    "scarce", [{"blocks": 4000, "max_running": 16}, {"blocks": 16 * 30, "max_running": 99}], ids=str
)
def test_places_and_blocks_go_by_weight_and_then_stay(scarce):
    simulation = Simulation(budget=512, **scarce)
    for _ in range(30):
        add(simulation, HEAVY, 100, 19, priority=-5)
    advance(simulation, 5)
    for _ in range(30):
        add(simulation, ("other", 3), 100, 19)
    advance(simulation, 8)
    held = Counter(sequence.tenant for sequence in simulation.scheduler.running)
    assert 2 <= held["other"] / held["heavy"] <= 3.4
    simulation.drain()
    assert simulation.scheduler.totals.preemptions <= 20


def test_streams_that_outnumber_a_steps_tokens_take_turns_by_weight():
    simulation = Simulation(blocks=4000, budget=4, max_running=16)
    for tenant in [HEAVY, ("other", 2)] * 8:
        add(simulation, tenant, 1, 400)
    advance(simulation, 40)
    tokens = computed_by_tenant(simulation, 150)
    assert tokens["other"] / tokens["heavy"] == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("max_tokens", [0, 1, 50])
def test_a_light_tenant_has_steps_of_its_own_behind_a_flood(max_tokens):
    simulation = Simulation(blocks=4000, budget=512)
    add(simulation, LIGHT, 4)
    for _ in range(100):
        add(simulation, HEAVY, 300, max_tokens, priority=-5)
    assert max(simulation.step().prompt_tokens for _ in range(30)) > 128
    assert simulation.step().prompt_tokens <= 128
    simulation.end_transfers(succeed=True)
    light = add(simulation, LIGHT, 400, min(max_tokens, 1))
    assert (simulation.step().prompt_tokens, first_token(simulation, light)) == (400, 0)


def test_a_tenant_that_has_long_been_alone_gets_whole_steps_again():
    simulation = Simulation(blocks=4000, budget=512)
    add(simulation, LIGHT, 4)
    add(simulation, HEAVY, 1, 2100)
    while simulation.scheduler.running or simulation.scheduler.waiting:
        step = simulation.scheduler.next_step()
        simulation.scheduler.commit(step, [ChunkOutput([], [Sample(1)])] * len(step.chunks))
    add(simulation, HEAVY, 4000)
    assert {simulation.step().prompt_tokens for _ in range(7)} == {512}


def test_one_tenants_handoffs_leave_room_for_anothers():
    simulation = Simulation(blocks=400)
    add(simulation, LIGHT, 4)
    for _ in range(20):
        add(simulation, HEAVY, 8, 5, handoff="always")
    simulation.step()
    light = add(simulation, LIGHT, 8, 5, handoff="always")
    simulation.step()
    assert light.state is State.RECEIVING


def test_a_request_for_most_of_the_blocks_is_not_starved_by_small_ones():
    simulation = Simulation(blocks=100, max_running=99)
    for _ in range(30):
        add(simulation, HEAVY, 12, 8)
    advance(simulation, 3)
    large = add(simulation, LIGHT, 320)

    def flood():
        while len(simulation.scheduler.waiting) < 20:
            add(simulation, HEAVY, 12, 8)

    assert steps_until(simulation, lambda: large.generated, flood) < 60


def test_a_full_queue_takes_only_tenants_below_their_share():
    simulation = Simulation(blocks=400, max_running=2, max_queue=6)

    def accepted(tenant):
        before = len(simulation.scheduler.waiting)
        with contextlib.suppress(OverloadedError):
            for _ in range(99):
                add(simulation, tenant, 4)
        return len(simulation.scheduler.waiting) - before

    assert [accepted(tenant) for tenant in (HEAVY, ("other", 3), HEAVY)] == [8, 6, 0]


def test_no_number_of_tenants_makes_a_limit_endless():
    held = Counter()
    for share in (Share(str(number)) for number in range(1000)):
        while has_room(10, held, share):
            held[share] += 1
    assert held.total() == 20


@given(
    st.lists(st.tuples(EVENTS, st.sampled_from([HEAVY, LIGHT, ("third", 4)])), max_size=40),
    st.sampled_from([1, 0, 2]),
    st.sampled_from([2, 5, 64]),
    st.sampled_from([{}, {"slots": 4}, {"windows": [(5, 8)]}]),
)
def test_every_tenant_gets_its_own_tokens_and_nothing_leaks(events, stages, budget, groups):
    simulation = Simulation(blocks=9, max_running=4, budget=budget, stages=stages, **groups)
    play(simulation, [(*e, "", tenant) if e[0] == "add" else e for e, tenant in events])
