"""The scheduler with sliding windows, alone and beside the other kinds of cache group."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.common.scheduler.sequence import State
from splitserve.common.spec.retention import chunked_window, sliding_window
from tests.support.simulation import EVENTS, Simulation, expected_tokens, play


@given(
    block_size=st.integers(1, 5),
    windows=st.dictionaries(st.integers(1, 9), st.integers(0, 8), min_size=1, max_size=2),
    kind=st.sampled_from([sliding_window, chunked_window]),
    extra_blocks=st.sampled_from([0, 5, 100]),
    slots=st.sampled_from([0, 0, 4, 12]),
    budget=st.integers(1, 20),
    stages=st.integers(0, 3),
    host=st.sampled_from([0, 2, 50]),
    drafts=st.sampled_from([0, 3]),
    events=st.lists(EVENTS, min_size=10, max_size=50),
)
def test_every_chunk_finds_its_own_window_and_no_block_leaks(
    block_size, windows, kind, extra_blocks, slots, budget, stages, host, drafts, events
):
    sizes = [(length, -((1 - length) // block_size) + 2 + n) for length, n in windows.items()]
    options = {"stages": stages, "slots": slots, "host": host, "drafts": drafts, "windows": sizes}
    options["window_kind"] = kind
    play(Simulation(-(-24 // block_size) + extra_blocks, block_size, budget, **options), events)


def windowed(blocks=64, **options):
    """With a window of 16 tokens, which is 4 blocks."""
    return Simulation(blocks=500, windows=[(16, blocks)], **options)


def finish(simulation, prompt, max_tokens=1, handoff="never"):
    sequence = simulation.add(prompt, max_tokens, handoff)
    simulation.drain()
    assert sequence.tokens == expected_tokens(sequence)
    return sequence


@pytest.mark.parametrize("stages", [0, 1, 2])
@pytest.mark.parametrize("handoff", ["never", "always"])
def test_a_request_of_ten_windows_never_holds_two(stages, handoff):
    simulation = windowed(stages=stages)
    sequence, held = simulation.add([1] * 110, 50, handoff), []
    while not sequence.finished:
        simulation.step(meanwhile=lambda: held.append(simulation.cache.pools[1].held))
        simulation.end_transfers(succeed=True)
    assert sequence.tokens == expected_tokens(sequence)
    assert 4 < max(held) < 8


@pytest.mark.parametrize("handoff", ["never", "always"])
def test_a_chunked_layer_holds_only_the_chunk_that_it_is_in(handoff):
    simulation = windowed(window_kind=chunked_window)
    sequence, held = simulation.add([1] * 110, 50, handoff), {}
    while not sequence.finished:
        held[sequence.computed] = simulation.cache.pools[1].held
        simulation.step()
        simulation.end_transfers(succeed=True)
    assert sequence.tokens == expected_tokens(sequence)
    assert [held[computed] for computed in (127, 129, 135)] == [4, 1, 2]


def test_every_stage_of_a_pipeline_gets_a_chunk_of_a_long_prompt():
    simulation = windowed(stages=2)
    simulation.add([1] * 110)
    simulation.fill_pipeline()
    assert len(simulation.in_flight) == 2


def test_prompts_whose_chunks_are_cut_short_share_a_step():
    simulation = windowed()
    for token in range(3):
        simulation.add([token] * 110)
    assert len(simulation.step().chunks) == 3


def test_a_prompt_waits_for_a_long_prefix_that_is_being_computed():
    simulation = windowed()
    _, second = (simulation.add([1] * 100 + [token] * 100) for token in (2, 3))
    simulation.drain()
    assert second.counters.cached_tokens == 100


@pytest.mark.parametrize("handoff", ["never", "always"])
@pytest.mark.parametrize("length", [40, 41, 43])
def test_the_same_prompt_and_the_next_turn_start_from_their_last_block(handoff, length):
    simulation = windowed()
    simulation.least_offers = False
    history = finish(simulation, [2] * length, 30, handoff).tokens
    assert finish(simulation, [2] * length).counters.cached_tokens == (length - 1) // 4 * 4
    assert len(history) - finish(simulation, [*history, 1]).counters.cached_tokens <= 4


def test_a_long_prompt_leaves_another_conversations_window_in_the_cache():
    simulation = windowed(blocks=16)
    history = finish(simulation, [2] * 41).tokens
    finish(simulation, [1] * 300)
    assert finish(simulation, [*history, 1]).counters.cached_tokens == 40


def test_a_shared_prefix_keeps_its_window_once_a_second_prompt_has_left_it():
    simulation = windowed(blocks=24)
    cached = [finish(simulation, [2] * 120 + [n] * 100).counters.cached_tokens for n in (3, 4, 5)]
    assert cached[1] < cached[2] == 120


def test_choices_share_the_window_of_their_prompt():
    simulation = windowed()
    first = simulation.add([1] * 62, 9, n=3)
    choices = [first, *first.siblings]
    simulation.drain()
    assert [choice.tokens for choice in choices] == list(map(expected_tokens, choices))
    assert simulation.computed_tokens == 62 + 3 * 8


def test_a_paused_request_lends_only_its_window():
    simulation = windowed()
    sequence = simulation.add([1] * 100, 50)
    while sequence.generated < 10:
        simulation.step()
    sequence.pausing = True
    simulation.step()
    assert simulation.lend(sequence, 0) == 109
    with simulation.cache.lend(sequence, 0) as loan:
        assert [len(extent.blocks) for extent in loan.extents] == [28, 5]


@pytest.mark.parametrize("blocks", range(6, 20))
def test_exports_that_share_a_window_never_wait_for_each_other(blocks):
    """They cannot be preempted, and the blocks that they share do not become free as they go."""
    simulation = windowed(blocks)
    finish(simulation, [1] * 41)
    exports = [simulation.add([1] * 40 + [token] * 60, 0) for token in range(2, 6)]
    simulation.drain()
    assert all(export.output.logits and export.state is State.RELEASED for export in exports)


def test_long_prompts_in_a_small_pool_take_turns_without_preemption():
    simulation = windowed(blocks=16)
    sequences = [simulation.add([n] * 100, 20) for n in range(8)]
    simulation.drain()
    assert all(sequence.tokens == expected_tokens(sequence) for sequence in sequences)
    assert simulation.scheduler.totals.preemptions == 0


def test_no_choice_forks_from_a_window_that_a_transfer_has_moved_on():
    simulation = Simulation(windows=[(5, 16)])
    finish(simulation, [1] * 9)
    first = simulation.add([1] * 8, 20, "always", n=2, given=(15, 1))
    [sibling] = first.siblings
    simulation.step()
    assert (first.state, first.computed) == (State.RECEIVING, 8)
    first.output.finish_reason = "stop"
    simulation.end_transfers(succeed=False)
    simulation.drain()
    assert sibling.tokens == expected_tokens(sibling)
