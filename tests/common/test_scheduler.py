import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.common.cache.pool import BlockPool
from splitserve.common.engine.scheduler import Scheduler, SchedulerConfig, Step
from splitserve.common.engine.sequence import Sequence, State
from splitserve.common.errors import OverloadedError
from splitserve.common.sampling.params import Sample, SamplingParams


def next_token(context):
    return (sum(context) + len(context)) % 3


def expected_tokens(sequence):
    tokens = sequence.tokens[: sequence.prompt_length]
    for _ in range(sequence.sampling.max_tokens):
        tokens.append(next_token(tokens))
    return tokens


class Simulation:
    """A model whose cache entry is the whole prefix, so any misplaced block shows."""

    def __init__(self, blocks=16, block_size=4, budget=64, max_running=8, max_queue=100, stages=1):
        config = SchedulerConfig(block_size, budget, max_running, max_queue, stages=stages)
        self.in_flight = []
        self.scheduler = Scheduler(config, BlockPool(blocks))
        self.pool = self.scheduler.pool
        self.memory = {}

    def add(self, prompt, max_tokens=1, handoff="never"):
        sampling = SamplingParams(max_tokens) if max_tokens else None
        self.scheduler.add(sequence := Sequence(prompt, sampling, handoff))
        return sequence

    def slot(self, blocks, position):
        block, offset = divmod(position, self.scheduler.config.block_size)
        return blocks[block], offset

    def write(self, blocks, tokens, start, stop):
        for position in range(start, stop):
            self.memory[self.slot(blocks, position)] = tokens[: position + 1]

    def fill_pipeline(self):
        config = self.scheduler.config
        while len(self.in_flight) < config.stages and (step := self.scheduler.next_step()).chunks:
            assert sum(len(c.tokens) for c in step.chunks.values()) <= config.max_batch_tokens
            assert len(self.scheduler.running) <= config.max_running
            self.in_flight.append(step)

    def step(self, meanwhile=lambda: None):
        self.fill_pipeline()
        step, outcomes = self.in_flight.pop(0) if self.in_flight else Step(), []
        meanwhile()
        for sequence, chunk in step.chunks.items():
            assert chunk.tokens
            assert sequence.blocks == chunk.blocks, "blocks were freed under a running step"
            self.write(chunk.blocks, sequence.tokens, chunk.start, chunk.stop)
            for position in range(chunk.stop):
                entry = self.memory[self.slot(chunk.blocks, position)]
                assert entry == sequence.tokens[: position + 1]
            if chunk.is_last:
                outcomes.append(Sample(next_token(sequence.tokens)) if chunk.sampling else b"x")
        self.scheduler.commit(step, outcomes)
        holders = itertools.chain(self.scheduler.running, *(s.chunks for s in self.in_flight))
        held = {block for sequence in holders for block in sequence.blocks}
        assert self.pool.held == len(held)
        assert self.pool.free + self.pool.cached + self.pool.held == self.pool.total
        return step

    def end_transfers(self, succeed, exact=True):
        for sequence in list(self.scheduler.running):
            if sequence.state is State.EXPORTING:
                self.scheduler.release(sequence)
            elif sequence.state is State.RECEIVING:
                length = sequence.prompt_length
                source = sequence.tokens if succeed else [-1] * length
                self.write(sequence.blocks, source, sequence.computed, length)
                sequence.append(Sample(next_token(sequence.tokens)))
                if succeed:
                    self.scheduler.complete_handoff(sequence, exact)
                else:
                    self.scheduler.abandon_handoff(sequence)

    def drain(self):
        for _ in range(5000):
            if not (self.scheduler.running or self.scheduler.waiting or self.in_flight):
                return
            self.step()
            self.end_transfers(succeed=True)
        pytest.fail("the scheduler stopped making progress")


EVENTS = st.one_of(
    st.tuples(
        st.just("add"),
        st.lists(st.integers(0, 1), min_size=1, max_size=14),
        st.integers(0, 10),
        st.sampled_from(["never", "never", "unless_cached", "always"]),
    ),
    st.tuples(st.just("step")),
    st.tuples(st.just("cancel"), st.integers(0, 50), st.booleans()),
    st.tuples(st.just("end_transfers"), st.booleans()),
)


@settings(max_examples=600)
@given(
    block_size=st.integers(1, 5),
    extra_blocks=st.integers(0, 8),
    budget=st.integers(1, 20),
    max_running=st.integers(1, 6),
    stages=st.integers(1, 4),
    events=st.lists(EVENTS, min_size=10, max_size=50),
)
def test_every_request_gets_its_own_tokens_and_no_block_leaks(
    block_size, extra_blocks, budget, max_running, stages, events
):
    simulation = Simulation(
        -(-24 // block_size) + extra_blocks, block_size, budget, max_running, stages=stages
    )
    sequences, cancelled = [], set()
    for event in events:
        match event:
            case "add", prompt, max_tokens, handoff:
                sequences.append(
                    simulation.add(prompt, max_tokens, handoff if max_tokens else "never")
                )
            case ("step",):
                simulation.step()
            case "cancel", index, mid_step if sequences:
                cancelled.add(victim := sequences[index % len(sequences)])
                if mid_step:
                    simulation.step(lambda: simulation.scheduler.release(victim))
                simulation.scheduler.release(victim)
            case "end_transfers", succeed:
                simulation.end_transfers(succeed)
    simulation.drain()

    assert simulation.pool.held == 0
    for sequence in set(sequences) - cancelled:
        if sequence.sampling:
            assert sequence.tokens == expected_tokens(sequence)
        else:
            assert sequence.logits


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
    assert (len(sequence.keys), simulation.pool.cached) == (4, 0)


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
    assert (old.preemptions, young.preemptions) == (0, 1)
    assert young.tokens == expected_tokens(young)


def test_a_fully_cached_prompt_still_computes_its_last_block():
    simulation = Simulation()
    simulation.add([1] * 8)
    simulation.drain()
    again = simulation.add([1] * 8)
    simulation.drain()
    assert again.cached_tokens == 4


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
    assert simulation.pool.find(sequence.keys) == []
    simulation.end_transfers(succeed=True)
    assert len(simulation.pool.find(sequence.keys)) == 2


def test_a_full_queue_refuses():
    simulation = Simulation(max_running=2, max_queue=1)
    for _ in range(3):
        simulation.add([1])
    with pytest.raises(OverloadedError, match="--max-queue"):
        simulation.add([1])
