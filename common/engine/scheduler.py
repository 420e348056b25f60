"""Decides what each step computes and who holds which blocks. It touches no tensor.

Oldest first, throughout: in admission, in the token budget, and in who keeps blocks when they
run out. A sequence gets blocks for all its tokens when it is admitted, so only a generating one
ever needs more.

With a pipeline, several steps are in flight, and they retire in order. A prompt may have a chunk
in each of them, while a generating sequence must wait for its token.
"""

from collections import deque
from dataclasses import dataclass, field

from splitserve.common.cache.keys import extend_keys
from splitserve.common.cache.layout import blocks_for
from splitserve.common.cache.pool import BlockPool
from splitserve.common.engine.sequence import Sequence, State
from splitserve.common.engine.states import StateSlots
from splitserve.common.engine.step import NO_SLOT, Chunk, Outcome
from splitserve.common.errors import OverloadedError


@dataclass(frozen=True, slots=True)
class SchedulerConfig:
    block_size: int
    max_batch_tokens: int
    max_running: int
    max_queue: int
    root_key: bytes = b""
    stages: int = 1


@dataclass(slots=True)
class Step:
    chunks: dict[Sequence, Chunk] = field(default_factory=dict)
    admitted: list[Sequence] = field(default_factory=list)


class Scheduler:
    def __init__(
        self, config: SchedulerConfig, pool: BlockPool, states: StateSlots | None = None
    ) -> None:
        """`states` is for models with recurrent layers."""
        self.config = config
        self.pool = pool
        self.states = states
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    @property
    def stuck(self) -> Sequence | None:
        """With no step to run: the sequence, if any, that only quarantined blocks keep out."""
        return self.waiting[0] if self.waiting and not self.running else None

    def add(self, sequence: Sequence) -> None:
        accepted = len(self.running) + len(self.waiting)
        if accepted >= self.config.max_running + self.config.max_queue:
            raise OverloadedError(
                f"the worker is full: {accepted} requests (--max-running plus --max-queue)"
            )
        self.waiting.append(sequence)

    def release(self, sequence: Sequence) -> None:
        """The one way out, however a sequence ends. Safe to repeat, and in the midst of a step."""
        if sequence.state is State.WAITING:
            self.waiting.remove(sequence)
        elif sequence.state is not State.RELEASED:
            self.running.remove(sequence)
        sequence.state = State.RELEASED
        if not sequence.in_flight:
            self._drop_blocks(sequence)

    def next_step(self) -> Step:
        step = Step()
        starved = self._grow_running()
        budget = self.config.max_batch_tokens
        # Generating sequences come first, so that a long prompt cannot stall their streams.
        generating, prompts = self._ready(without=starved)
        for sequence in generating + prompts:
            if budget:
                budget -= self._schedule(step, sequence, budget)
        while budget and not starved and self.waiting and self._admit(sequence := self.waiting[0]):
            step.admitted.append(sequence)
            if sequence.state is State.RUNNING:
                budget -= self._schedule(step, sequence, budget)
        return step

    def commit(self, step: Step, outcomes: list[Outcome]) -> None:
        """Retires the oldest step in flight. Takes one outcome for each last chunk."""
        remaining = iter(outcomes)
        for sequence, chunk in step.chunks.items():
            self._advance(sequence, chunk.stop)
            outcome = next(remaining) if chunk.is_last else None
            if chunk.is_last and sequence.state is State.RUNNING:
                if isinstance(outcome, bytes):
                    sequence.logits, sequence.state = outcome, State.EXPORTING
                else:
                    sequence.append(outcome)
            if sequence.finished or sequence.state is State.RELEASED:
                self.release(sequence)

    def complete_handoff(self, sequence: Sequence, exact: bool = True) -> None:
        """The owner has confirmed its lease, so what was read counts as computed."""
        sequence.scheduled, sequence.exact = sequence.prompt_length, exact
        self._advance(sequence, sequence.prompt_length)
        sequence.state = State.RUNNING
        if sequence.finished:
            self.release(sequence)

    def abandon_handoff(self, sequence: Sequence) -> None:
        """Computes the prompt here instead, in other blocks: a read may still land in these."""
        if sequence.finished:
            self.release(sequence)
        else:
            self._requeue(sequence)
            sequence.cached_tokens = None

    def _admit(self, sequence: Sequence) -> bool:
        if len(self.running) >= self.config.max_running:
            return False
        size, length = self.config.block_size, len(sequence.tokens)
        extend_keys(sequence.keys, sequence.tokens, size, self.config.root_key)
        # The last token is always computed, since its logits are not cached.
        cached = self.pool.find(sequence.keys[: (length - 1) // size])
        usable = (
            self.states.restorable(sequence.keys[: len(cached)]) if self.states else len(cached)
        )
        nearly_cached = 0 < usable == blocks_for(length, size) - 1
        receives = sequence.handoff == "always" or (
            sequence.handoff == "unless_cached" and not nearly_cached
        )
        # A handoff brings the recurrent state, so all the cached blocks are of use to it.
        hits = cached if receives else cached[:usable]
        missing = blocks_for(length, size) - len(hits)
        # A spare block for each sequence that may grow, or it would preempt this one at once.
        spare = sum(other.sampling is not None for other in self.running)
        if missing + spare > self.pool.available(keeping=hits):
            return False
        if self.states and not (
            self.states.admit_receiver(sequence)
            if receives
            else self.states.admit(sequence, usable, len(cached))
        ):
            return False

        self.running.append(self.waiting.popleft())
        self.pool.hold(hits)
        sequence.blocks = hits + self.pool.allocate(missing)
        sequence.scheduled = sequence.computed = len(hits) * size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
        sequence.state = State.RECEIVING if receives else State.RUNNING
        sequence.handoff, sequence.deadline, sequence.exact = "never", None, True
        return True

    def _grow_running(self) -> list[Sequence]:
        """Returns those that must wait for a block, as its holder is in flight."""
        starved = []
        for sequence in list(self.running):
            capacity = len(sequence.blocks) * self.config.block_size
            while sequence.state is State.RUNNING and capacity < len(sequence.tokens):
                if self.pool.available():
                    sequence.blocks = sequence.blocks + self.pool.allocate(1)
                    break
                youngest = next(s for s in reversed(self.running) if _can_be_preempted(s))
                if youngest.in_flight:
                    starved.append(sequence)
                    break
                youngest.preemptions += 1
                self._requeue(youngest)
        return starved

    def _ready(self, without: list[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
        """One stage's share of the generating sequences, and the unfinished prompts."""
        generating, prompts, in_flight = [], [], 0
        for sequence in self.running:
            if sequence.state is not State.RUNNING or sequence in without:
                continue
            match len(sequence.tokens) - sequence.scheduled:
                case 0:
                    in_flight += 1
                case 1:
                    generating.append(sequence)
                case _:
                    prompts.append(sequence)
        return generating[: blocks_for(len(generating) + in_flight, self.config.stages)], prompts

    def _requeue(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._drop_blocks(sequence)
        sequence.state, sequence.computed, sequence.scheduled = State.WAITING, 0, 0
        self.waiting.appendleft(sequence)

    def _schedule(self, step: Step, sequence: Sequence, budget: int) -> int:
        start = sequence.scheduled
        tokens = sequence.tokens[start : start + budget]
        is_last = start + len(tokens) == len(sequence.tokens)
        slots = (
            self.states.schedule(sequence, start + len(tokens)) if self.states else (NO_SLOT, ())
        )
        step.chunks[sequence] = Chunk(
            tokens, start, sequence.blocks, is_last, sequence.sampling, *slots
        )
        sequence.scheduled += len(tokens)
        return len(tokens)

    def _advance(self, sequence: Sequence, computed: int) -> None:
        size = self.config.block_size
        extend_keys(sequence.keys, sequence.tokens, size, self.config.root_key)
        for index in range(sequence.computed // size, computed // size):
            if sequence.exact:
                self.pool.publish(sequence.blocks[index], sequence.keys[index])
        if self.states:
            self.states.advance(sequence, computed)
        sequence.computed = computed

    def _drop_blocks(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        if self.states:
            self.states.release(sequence)


def _can_be_preempted(sequence: Sequence) -> bool:
    """Not while a transfer may be reading or writing its blocks."""
    return sequence.state is State.RUNNING and sequence.sampling is not None
