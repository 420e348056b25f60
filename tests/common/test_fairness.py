"""No request holds up the rest. Time is counted in steps of the real scheduler."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.common.scheduler.sequence import State
from tests.support.simulation import Simulation, expected_tokens

# One stage, overlapped steps, and a pipeline, with how many steps each may have in flight.
DEPTHS = [(1, 1), (0, 2), (2, 2)]


def advance(simulation, steps=1):
    for _ in range(steps):
        simulation.step()
        simulation.end_transfers(succeed=True)


def steps_until(simulation, condition, meanwhile=lambda: None, most=400):
    for steps in range(most):
        if condition():
            return steps
        meanwhile()
        advance(simulation)
    pytest.fail("it was starved")


def first_token(simulation, sequence):
    return steps_until(simulation, lambda: sequence.generated or sequence.output.logits)


@pytest.mark.parametrize(("stages", "depth"), DEPTHS)
@pytest.mark.parametrize("priority", [-1, 0, 1])
@pytest.mark.parametrize("n", [16, 24])
def test_a_request_with_every_place_gives_one_up_and_computes_nothing_twice(
    stages, depth, priority, n
):
    simulation = Simulation(blocks=400, max_running=16, stages=stages)
    first = simulation.add([1] * 4, max_tokens=30, n=n)
    choices = [first, *first.siblings]
    advance(simulation, 6)
    assert len(simulation.scheduler.running) == 16
    short = simulation.add([2] * 3, max_tokens=4, priority=priority)
    assert first_token(simulation, short) <= 2 * depth - 1
    simulation.drain()
    assert [choice.tokens for choice in choices] == list(map(expected_tokens, choices))
    assert (simulation.scheduler.totals.preemptions, short.counters.preemptions) == (1, 0)
    assert simulation.computed_tokens == 4 + n * 29 + 3 + 3


@pytest.mark.parametrize(
    "scarce", [{"blocks": 30}, {"slots": 9}, {"budget": 8}, {"max_running": 8}], ids=str
)
def test_choices_give_way_whatever_it_is_that_they_hold(scarce):
    simulation = Simulation(**{"blocks": 400, "max_running": 64, **scarce})
    for token in range(3):
        simulation.add([token] * 4, max_tokens=40, n=12)
    advance(simulation, 12)
    short = simulation.add([2] * 5, max_tokens=9)
    assert first_token(simulation, short) == 1
    assert steps_until(simulation, lambda: short.finished) == 8
    simulation.drain()


@pytest.mark.parametrize("scarce", [{"blocks": 60}, {"max_running": 16}], ids=str)
def test_a_choice_that_gave_way_does_not_come_back_only_to_give_way_again(scarce):
    simulation = Simulation(**{"blocks": 400, "max_running": 64, **scarce})
    first = simulation.add([1] * 4, max_tokens=20, n=12)
    choices = [first, *first.siblings]
    advance(simulation, 10)
    for n in range(60):
        simulation.add([n + 2] * 12, max_tokens=3 + n % 7)
    simulation.drain()
    assert [choice.tokens for choice in choices] == list(map(expected_tokens, choices))
    assert 1 <= max(choice.counters.preemptions for choice in choices) <= 2


def test_requests_with_equally_many_choices_keep_theirs_together():
    simulation = Simulation(blocks=400, max_running=8)
    for token in range(6):
        simulation.add([token] * 4, max_tokens=10, n=4)
        advance(simulation, 2)
    simulation.drain()
    assert simulation.scheduler.totals.preemptions == 0


@pytest.mark.parametrize("scarce", [{"blocks": 16}, {"slots": 4}, {"max_running": 4}], ids=str)
def test_a_higher_priority_preempts_and_an_equal_one_waits(scarce):
    simulation = Simulation(**{"blocks": 400, "block_size": 8, **scarce})
    running = [simulation.add([n] * 17, max_tokens=7) for n in range(4)]
    advance(simulation, 2)
    equal = simulation.add([5] * 17, max_tokens=2)
    advance(simulation)
    assert (equal.state, simulation.scheduler.totals.preemptions) == (State.WAITING, 0)
    urgent = simulation.add([6] * 17, max_tokens=2, priority=-1)
    assert first_token(simulation, urgent) == 1
    assert [sequence.counters.preemptions for sequence in running] == [0, 0, 0, 1]


def test_nobody_is_preempted_in_vain():
    simulation = Simulation(blocks=12)
    simulation.add([1] * 24, max_tokens=4, priority=-1)
    simulation.add([2] * 4, max_tokens=4)
    advance(simulation)
    simulation.add([3] * 32, priority=-1)
    simulation.drain()
    assert simulation.scheduler.totals.preemptions == 0


def test_a_higher_priority_goes_ahead_of_prompts_and_streams_that_fill_the_steps():
    simulation = Simulation(blocks=400, budget=4)
    for n in range(4):
        simulation.add([n], max_tokens=50)
    simulation.add([1] * 40)
    advance(simulation, 3)
    assert first_token(simulation, simulation.add([2] * 12, priority=-1)) == 3


@pytest.mark.parametrize(("stages", "depth"), DEPTHS)
@pytest.mark.parametrize("max_tokens", [0, 1], ids=["exported", "generated"])
@pytest.mark.parametrize("length", [16, 50])
def test_a_short_prompt_goes_ahead_of_long_ones_whenever_it_comes(
    stages, depth, max_tokens, length
):
    simulation = Simulation(blocks=60, budget=16, stages=stages)
    for n in range(40):
        simulation.add([n] * length, max_tokens)
    for n in range(5):
        advance(simulation)
        assert first_token(simulation, simulation.add([50 + n] * 3, max_tokens)) <= depth
    assert simulation.scheduler.waiting


@pytest.mark.parametrize("scarce", [{"blocks": 60}, {"max_running": 4}], ids=str)
def test_a_short_handoff_goes_ahead_of_those_that_would_only_wait_for_prefill(scarce):
    simulation = Simulation(**{"blocks": 400, **scarce})
    first, *_ = [simulation.add([n] * 50, handoff="always") for n in range(12)]
    simulation.step()
    short = simulation.add([20] * 3, handoff="always")
    if "max_running" in scarce:
        simulation.scheduler.release(first)
    simulation.step()
    assert short.state is State.RECEIVING


def test_a_cached_prompt_counts_as_short():
    simulation = Simulation(blocks=400, budget=16)
    simulation.add([7] * 80)
    simulation.drain()
    for n in range(12):
        simulation.add([n + 10] * 50)
    advance(simulation)
    assert first_token(simulation, simulation.add([7] * 83)) == 1


def test_a_short_prompt_waits_for_a_prefix_that_is_being_computed():
    simulation = Simulation(blocks=400, budget=8)
    long = simulation.add([1] * 24 + [2] * 80)
    advance(simulation)
    short = simulation.add([1] * 24 + [3] * 2)
    assert first_token(simulation, short) == 3
    assert (short.counters.cached_tokens, long.generated) == (24, 0)


@given(st.integers(2, 9), st.booleans(), st.sampled_from([0, 1, 2]))
def test_a_flood_of_short_prompts_leaves_a_long_one_half_of_every_step(length, scored, stages):
    simulation = Simulation(blocks=400, budget=16, max_running=64, max_queue=999, stages=stages)
    long = simulation.add([1] * 80, scored=scored)
    tokens = iter(range(2, 9999))

    def flood():
        for _ in range(4):
            simulation.add([next(tokens)] * length, max_tokens=0, scored=scored)

    assert steps_until(simulation, lambda: long.generated, flood) <= 80 / 6


def test_requests_that_fit_go_ahead_until_the_one_that_does_not_has_aged():
    simulation = Simulation(blocks=16, max_queue=999)
    simulation.add([1] * 20, max_tokens=12)
    advance(simulation)
    long, short = simulation.add([2] * 62), []

    def flood():
        short.append(simulation.add([3 + len(short)] * 3, max_tokens=3))

    steps_until(simulation, lambda: long.state is not State.WAITING, flood)
    assert short[0].finished
    assert sum(sequence.generated > 0 for sequence in short) == 62 // 3


@pytest.mark.parametrize("holder", [{"priority": 1}, {"n": 2}], ids=str)
def test_one_that_has_aged_is_not_overtaken_for_room_that_it_may_preempt_too(holder):
    simulation = Simulation(blocks=40, max_queue=999)
    stream = simulation.add([1] * 4, max_tokens=60, **holder)
    tokens = iter(range(3, 999))

    def flood():
        simulation.add([next(tokens)] * 9, max_tokens=5)

    for _ in range(5):
        flood()
        advance(simulation)
    long = simulation.add([2] * 112)
    assert steps_until(simulation, lambda: long.generated, flood) <= 112 // 9 + 5 + 3
    assert not stream.finished
