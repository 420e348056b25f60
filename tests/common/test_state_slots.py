"""The scheduler with a recurrent model, whose state here is the whole prefix that it stands for."""

from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.common.scheduler.sequence import State
from tests.support.simulation import EVENTS, Simulation, expected_tokens, play


@settings(max_examples=600)
@given(
    block_size=st.integers(1, 5),
    extra_blocks=st.integers(0, 12),
    slots=st.integers(3, 12),
    budget=st.integers(1, 20),
    stages=st.integers(0, 2),
    host=st.sampled_from([0, 2, 50]),
    drafts=st.sampled_from([0, 3]),
    events=st.lists(EVENTS, min_size=10, max_size=50),
)
def test_every_chunk_starts_from_its_own_state_and_no_slot_leaks(
    block_size, extra_blocks, slots, budget, stages, host, drafts, events
):
    blocks = -(-24 // block_size) + extra_blocks
    options = {"stages": stages, "slots": slots, "host": host, "drafts": drafts}
    play(Simulation(blocks, block_size, budget, **options), events)


def finish(simulation, prompt, max_tokens=1, handoff="never"):
    sequence = simulation.add(prompt, max_tokens, handoff)
    simulation.drain()
    assert sequence.tokens == expected_tokens(sequence)
    return sequence


@given(
    st.integers(1, 20), st.integers(1, 30), st.integers(1, 9), st.sampled_from(["never", "always"])
)
def test_the_next_turn_computes_at_most_its_new_tokens_and_one_block(prompt, reply, new, handoff):
    simulation = Simulation(blocks=64, slots=4)
    history = finish(simulation, [2] * prompt, reply, handoff).tokens
    assert len(history) - finish(simulation, history + [1] * new).counters.cached_tokens <= 4


def test_an_edited_reply_reuses_the_prompt_however_long_the_reply_was():
    simulation = Simulation(blocks=64, slots=4)
    history = finish(simulation, [2] * 10, max_tokens=80).tokens
    assert finish(simulation, [*history[:30], 5, *history[30:]]).counters.cached_tokens == 8


def test_a_shared_prefix_gets_a_snapshot_once_a_second_prompt_has_left_it():
    simulation = Simulation(blocks=64, slots=8)
    cached = [finish(simulation, [2] * 12 + [n] * 10).counters.cached_tokens for n in (3, 4, 5)]
    assert cached == [0, 0, 12]


def test_without_a_free_slot_requests_wait():
    simulation = Simulation(blocks=64, slots=3)
    sequences = [simulation.add([n], max_tokens=9) for n in range(5)]
    simulation.step()
    assert [s.state for s in sequences] == [State.RUNNING] * 3 + [State.WAITING] * 2
    simulation.drain()
    assert all(sequence.tokens == expected_tokens(sequence) for sequence in sequences)
