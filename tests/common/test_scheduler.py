import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.common.base.errors import OverloadedError
from splitserve.common.scheduler.sequence import State
from tests.support.simulation import EVENTS, Simulation, expected_tokens, play


@settings(max_examples=800)
@given(
    block_size=st.integers(1, 5),
    extra_blocks=st.integers(0, 8),
    budget=st.integers(1, 20),
    max_running=st.integers(1, 6),
    stages=st.integers(0, 3),
    host=st.sampled_from([0, 2, 50]),
    drafts=st.sampled_from([0, 3]),
    events=st.lists(EVENTS, min_size=10, max_size=50),
)
def test_every_request_gets_its_own_tokens_and_no_block_leaks(
    block_size, extra_blocks, budget, max_running, stages, host, drafts, events
):
    simulation = Simulation(
        -(-24 // block_size) + extra_blocks,
        block_size,
        budget,
        max_running,
        stages=stages,
        host=host,
        drafts=drafts,
    )
    play(simulation, events)


def test_a_pipeline_gets_even_micro_batches_and_several_chunks_of_one_prompt():
    simulation = Simulation(blocks=64, budget=8, stages=3)
    prompt = simulation.add([0] * 30)
    simulation.fill_pipeline()
    assert [step.chunks[prompt].start for step in simulation.in_flight] == [0, 8, 16]
    simulation.drain()

    for index in range(6):
        simulation.add([index], max_tokens=20)
    for _ in range(4):
        simulation.step()
    simulation.fill_pipeline()
    assert [len(step.chunks) for step in simulation.in_flight] == [2, 2, 2]


def test_pages_from_a_narrower_dtype_and_all_that_follow_stay_out_of_the_prefix_cache():
    simulation = Simulation()
    sequence = simulation.add([1] * 9, max_tokens=9, handoff="always")
    simulation.step()
    simulation.end_transfers(succeed=True, exact=False)
    simulation.drain()
    assert (len(sequence.cache.keys), simulation.pool.cached) == (4, 0)


def test_a_generating_request_goes_before_an_older_prompt():
    simulation = Simulation(budget=4)
    generating = simulation.add([1], max_tokens=9, handoff="always")
    long = simulation.add([0] * 30)
    simulation.step()
    simulation.end_transfers(succeed=True)
    simulation.scheduler.running.reverse()
    chunks = simulation.step().chunks
    assert (len(chunks[generating].tokens), len(chunks[long].tokens)) == (1, 3)


def test_the_youngest_is_preempted_and_still_finishes():
    simulation = Simulation(blocks=6)
    old, young = simulation.add([1] * 4, 16), simulation.add([2] * 4, 16)
    simulation.drain()
    assert (old.counters.preemptions, young.counters.preemptions) == (0, 1)
    assert young.tokens == expected_tokens(young)


def test_a_fully_cached_prompt_still_computes_its_last_block():
    simulation = Simulation()
    simulation.add([1] * 8)
    simulation.drain()
    again = simulation.add([1] * 8)
    simulation.drain()
    assert again.counters.cached_tokens == 4


def test_auto_hands_off_unless_only_one_block_is_missing():
    simulation = Simulation()
    simulation.add([1] * 9)
    simulation.drain()
    prompts = {"cold": [2] * 3, "warm": [1] * 11, "longer": [1] * 13}
    sequences = {name: simulation.add(p, 5, "unless_cached") for name, p in prompts.items()}
    simulation.step()
    receiving = {name for name, s in sequences.items() if s.state is State.RECEIVING}
    assert receiving == {"cold", "longer"}


def test_received_blocks_enter_the_prefix_cache_only_once_confirmed():
    simulation = Simulation()
    sequence = simulation.add([1] * 9, handoff="always")
    simulation.step()
    assert not any(key in simulation.pool for key in sequence.cache.keys)
    simulation.end_transfers(succeed=True)
    assert sum(key in simulation.pool for key in sequence.cache.keys) == 2


def test_priority_decides_who_is_admitted_and_who_is_preempted():
    simulation = Simulation(max_running=1)
    sequences = [simulation.add([n], 2, priority=p) for n, p in enumerate([0, 5, -1, 0])]
    order = [sequences.index(s) for _ in range(8) for s in simulation.step().chunks]
    assert order == [2, 2, 0, 0, 3, 3, 1, 1]

    simulation = Simulation(blocks=6)
    old = simulation.add([1] * 4, 16, priority=1)
    simulation.step()
    young = simulation.add([2] * 4, 16)
    simulation.drain()
    assert (old.counters.preemptions, young.counters.preemptions) == (1, 0)


def test_prompts_share_blocks_only_with_the_same_salt():
    simulation, cached = Simulation(), []
    for salt in ["", "a", "b", "a", ""]:
        sequence = simulation.add([1] * 9, salt=salt)
        simulation.drain()
        cached.append(sequence.counters.cached_tokens)
    assert cached == [0, 0, 0, 8, 8]


def test_a_full_queue_refuses():
    simulation = Simulation(max_running=2, max_queue=1)
    for _ in range(3):
        simulation.add([1])
    with pytest.raises(OverloadedError, match="--max-queue"):
        simulation.add([1])


def test_a_requests_choices_count_as_one_towards_the_limit():
    simulation = Simulation(max_running=1, max_queue=1)
    simulation.add([1], max_tokens=9, n=8)
    simulation.step()
    simulation.end_transfers(succeed=True)
    assert len(simulation.scheduler.waiting) == 7
    simulation.add([2])
    with pytest.raises(OverloadedError, match="2 requests"):
        simulation.add([3])


@pytest.mark.parametrize("slots", [0, 8])
@pytest.mark.parametrize("handoff", ["never", "always"])
@pytest.mark.parametrize("length", [3, 8, 9])
def test_choices_compute_their_prompt_once(slots, handoff, length):
    simulation = Simulation(slots=slots)
    first = simulation.add([1] * length, max_tokens=3, handoff=handoff, n=3)
    choices = [first, *first.siblings]
    simulation.drain()
    assert [choice.tokens for choice in choices] == list(map(expected_tokens, choices))
    assert simulation.computed_tokens == length * (handoff == "never") + 3 * 2


@given(st.sampled_from([0, 12]), st.integers(0, 2), st.booleans())
def test_with_a_host_tier_a_preempted_request_computes_nothing_twice(slots, stages, exact):
    simulation = Simulation(blocks=8, slots=slots, stages=stages, host=100)
    sequences = [simulation.add([n, 1, 2], 22, "always") for n in range(4)]
    simulation.step()
    simulation.end_transfers(succeed=True, exact=exact)
    simulation.drain()
    assert sum(sequence.counters.preemptions for sequence in sequences) >= 3
    assert simulation.computed_tokens == 4 * 21


def test_an_evicted_prefix_comes_back_from_the_host_tier():
    simulation = Simulation(blocks=4, host=8)
    for prompt, cached in [([1] * 13, 0), ([2] * 13, 0), ([1] * 13, 12)]:
        sequence = simulation.add(prompt)
        simulation.drain()
        assert sequence.counters.cached_tokens == cached


def test_a_resumed_request_goes_ahead_of_the_queue_and_its_limit():
    simulation = Simulation(max_running=1, max_queue=1)
    running, urgent = simulation.add([1], 9), simulation.add([2], priority=-5)
    with pytest.raises(OverloadedError):
        simulation.add([3])
    resumed = simulation.resume(running)
    assert simulation.scheduler.waiting == [resumed, urgent, running]
    assert simulation.step().admitted == [resumed]
