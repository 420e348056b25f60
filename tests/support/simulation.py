"""The scheduler, run on a model whose every result can be worked out by hand."""

import itertools

import pytest
from hypothesis import strategies as st

from splitserve.common.cache.events import CHECKPOINT_GROUP, KV_GROUP, BlockStored
from splitserve.common.cache.keys import event_hash
from splitserve.common.engine.scheduler import Scheduler, SchedulerConfig, Step
from splitserve.common.engine.sequence import Sequence, State
from splitserve.common.engine.step import NO_SLOT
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

    def __init__(
        self, blocks=16, block_size=4, budget=64, max_running=8, max_queue=100, stages=1, slots=0
    ):
        """0 stages stands for one stage with overlapped steps."""
        config = SchedulerConfig(
            block_size, budget, max_running, max_queue, b"", stages or 1, not stages
        )
        self.sampled = []
        self.in_flight = []
        self.scheduler = Scheduler(config, blocks, slots)
        self.scheduler.journal.on_news = lambda: None
        self.published = {KV_GROUP: set(), CHECKPOINT_GROUP: set()}
        self.states = {NO_SLOT: []}
        self.pool = self.scheduler.pool
        self.memory, self.lendable = {}, {}

    def add(self, prompt, max_tokens=1, handoff="never", lendable=0, priority=0, salt=""):
        sampling = SamplingParams(max_tokens) if max_tokens else None
        checkpoint = 0 if sampling else len(prompt) // 2
        sequence = Sequence(prompt, sampling, handoff, checkpoint, lendable, salt, priority)
        self.lendable[sequence] = min(lendable, len(prompt) - 1)
        self.scheduler.add(sequence)
        return sequence

    def check_events(self):
        """A subscriber that follows them knows exactly what is cached."""
        for event in self.scheduler.journal.take():
            known, hashes = self.published[event.group_idx], set(event.block_hashes)
            assert known.isdisjoint(hashes) if isinstance(event, BlockStored) else hashes <= known
            known ^= hashes
        states = self.scheduler.states
        keys = [self.pool.findable(), states.pool.findable() if states else []]
        assert list(self.published.values()) == [set(map(event_hash, group)) for group in keys]

    def slot(self, blocks, position):
        block, offset = divmod(position, self.scheduler.config.block_size)
        return blocks[block], offset

    def write(self, blocks, tokens, start, stop):
        for position in range(start, stop):
            self.memory[self.slot(blocks, position)] = tokens[: position + 1]

    def fill_pipeline(self):
        config = self.scheduler.config
        while len(self.in_flight) < config.depth and (step := self.scheduler.next_step()).chunks:
            assert sum(len(c.tokens) for c in step.chunks.values()) <= config.max_batch_tokens
            assert len(self.scheduler.running) <= config.max_running
            self.in_flight.append(step)

    def step(self, meanwhile=lambda: None):
        self.fill_pipeline()
        step, outcomes = self.in_flight.pop(0) if self.in_flight else Step(), []
        meanwhile()
        for sequence, chunk in step.chunks.items():
            own = [self.sampled[-1 - token] if token < 0 else token for token in chunk.tokens]
            tokens = sequence.tokens[: chunk.start] + own
            assert own
            assert sequence.blocks[: len(chunk.blocks)] == chunk.blocks, "freed under a step"
            self.write(chunk.blocks, tokens, chunk.start, chunk.stop)
            for position in range(chunk.stop):
                assert self.memory[self.slot(chunk.blocks, position)] == tokens[: position + 1]
            if self.scheduler.states:
                assert self.states[chunk.state_source] == tokens[: chunk.start]
                for position, slot in chunk.state_targets:
                    self.states[slot] = tokens[:position]
            if chunk.is_last:
                outcomes.append(Sample(next_token(tokens)) if chunk.sampling else b"x")
        self.sampled = [getattr(outcome, "token", None) for outcome in outcomes]
        self.scheduler.commit(step, outcomes)
        holders = itertools.chain(self.scheduler.running, *(s.chunks for s in self.in_flight))
        held = {block for sequence in holders for block in sequence.blocks}
        assert self.pool.held == len(held)
        assert self.pool.free + self.pool.cached + self.pool.held == self.pool.total
        self.check_events()
        return step

    def end_transfers(self, succeed, exact=True):
        for sequence in list(self.scheduler.running):
            if sequence.state is State.EXPORTING:
                for slot, stop in zip(
                    sequence.export_slots, [None, sequence.wanted_checkpoint], strict=False
                ):
                    assert self.states[slot] == sequence.tokens[:stop]
                self.scheduler.release(sequence)
            elif sequence.state in (State.RECEIVING, State.BORROWING):
                whole = sequence.state is State.RECEIVING
                stop = sequence.prompt_length if whole else self.lendable[sequence]
                source = sequence.tokens if succeed else [-1] * stop
                self.write(sequence.blocks, source, sequence.computed, stop)
                if states := self.scheduler.states:
                    slots = states.receive(sequence, stop, with_checkpoint=whole)
                    for slot, at in zip(slots, [stop, sequence.wanted_checkpoint], strict=False):
                        self.states[slot] = source[:at]
                if whole:
                    sequence.append(Sample(next_token(sequence.tokens)))
                if succeed:
                    self.scheduler.complete_handoff(sequence, stop, exact)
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
        st.sampled_from([0, 0, 3, 4, 20]),
        st.integers(-1, 1),
    ),
    st.tuples(st.just("step")),
    st.tuples(st.just("cancel"), st.integers(0, 50), st.booleans()),
    st.tuples(st.just("end_transfers"), st.booleans()),
)


def play(simulation, events):
    """Asserts that every request gets its own tokens, and that nothing leaks."""
    sequences, cancelled = [], set()
    for event in events:
        match event:
            case "add", prompt, max_tokens, handoff, *options:
                sequences.append(
                    simulation.add(prompt, max_tokens, handoff if max_tokens else "never", *options)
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
    assert not (simulation.scheduler.states and simulation.scheduler.states.pool.held)
    for sequence in set(sequences) - cancelled:
        if sequence.sampling:
            assert sequence.tokens == expected_tokens(sequence)
        else:
            assert sequence.logits
