"""Decides what each step computes and who holds which blocks. It touches no tensor.

By priority and then oldest first, throughout: in admission, in the token budget, and in who keeps
blocks when they run out. A sequence gets blocks for all its tokens when it is admitted, so only a
generating one ever needs more.

With a pipeline, several steps are in flight, and they retire in order. A prompt may have a chunk
in each of them, while a generating sequence must wait for its token. With overlap there are two
steps in flight, and the later one names a token by its row in the earlier.
"""

import itertools
from bisect import insort
from dataclasses import dataclass, field
from functools import partial

from splitserve.common.cache.events import KV_GROUP, Journal
from splitserve.common.cache.keys import extend_keys, root_key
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
    fingerprint: bytes = b""
    stages: int = 1
    overlapped: bool = False

    @property
    def depth(self) -> int:
        """How many steps may be in flight."""
        return 2 if self.overlapped else self.stages


@dataclass(slots=True)
class Step:
    chunks: dict[Sequence, Chunk] = field(default_factory=dict)
    admitted: list[Sequence] = field(default_factory=list)
    last_chunks: int = 0


class Scheduler:
    def __init__(self, config: SchedulerConfig, blocks: int, state_slots: int = 0) -> None:
        """A model with recurrent layers has state slots."""
        self.config = config
        self.journal = journal = Journal(config.block_size)
        self.pool = BlockPool(blocks, partial(journal.removed, KV_GROUP))
        self.states = StateSlots(state_slots, config.block_size, journal) if state_slots else None
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self._arrivals = itertools.count()

    @property
    def queued_tokens(self) -> int:
        """Of the prompts that will be computed here, as far as is known before their admission."""
        waiting = (s.prompt_length for s in self.waiting if s.handoff == "never")
        running = (s.prompt_length - s.computed for s in self.running if s.state is State.RUNNING)
        return sum(waiting) + sum(max(0, tokens) for tokens in running)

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
        sequence.arrival = next(self._arrivals)
        insort(self.waiting, sequence, key=_precedence)

    def cached_prefix(self, tokens: list[int], cache_salt: str) -> tuple[list[int], list[int]]:
        """The blocks that a prompt could start from, and the slot of the checkpoint after them."""
        sequence = Sequence(tokens, None, cache_salt=cache_salt)
        cached, usable = self._look_up(sequence)
        slots = self.states.pool.find(sequence.keys[:usable][-1:]) if self.states else []
        return cached[:usable], slots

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
            if chunk.stop <= len(sequence.tokens):
                self._advance(sequence, chunk.stop)
            else:  # it ran on a token that the sequence ended without
                sequence.computed = chunk.stop
            outcome = next(remaining) if chunk.is_last else None
            if chunk.is_last and sequence.state is State.RUNNING:
                if isinstance(outcome, bytes):
                    sequence.logits, sequence.state = outcome, State.EXPORTING
                else:
                    sequence.append(outcome)
            if sequence.finished or sequence.state is State.RELEASED:
                self.release(sequence)

    def complete_handoff(self, sequence: Sequence, stop: int, exact: bool = True) -> None:
        """The owner has confirmed its lease, so what was read counts as computed."""
        sequence.scheduled, sequence.exact = stop, exact
        self._advance(sequence, stop)
        sequence.state = State.RUNNING
        if sequence.finished:
            self.release(sequence)

    def abandon_handoff(self, sequence: Sequence) -> None:
        """Computes the prompt here instead, in other blocks: a read may still land in these."""
        if sequence.finished:
            self.release(sequence)
        else:
            self._requeue(sequence)
            sequence.cached_tokens, sequence.borrowed_tokens = None, 0

    def _admit(self, sequence: Sequence) -> bool:
        if len(self.running) >= self.config.max_running:
            return False
        size, length = self.config.block_size, len(sequence.tokens)
        cached, usable = self._look_up(sequence)
        state = _first_state(sequence, usable * size, size)
        # A handoff brings the recurrent state, so all the cached blocks are of use to it.
        hits = cached if state is State.RECEIVING else cached[:usable]
        missing = blocks_for(length, size) - len(hits)
        # A spare block for each sequence that may grow, or it would preempt this one at once.
        spare = sum(other.sampling is not None for other in self.running)
        if missing + spare > self.pool.available(keeping=hits):
            return False
        if self.states:
            if not self.states.admit(
                sequence, usable if state is State.RUNNING else 0, len(cached)
            ):
                return False
            if state is State.RECEIVING:
                sequence.wanted_checkpoint = self.states.missing_checkpoint(sequence)

        insort(self.running, self.waiting.pop(0), key=_precedence)
        self.pool.hold(hits)
        sequence.blocks = hits + self.pool.allocate(missing)
        sequence.scheduled = sequence.computed = len(hits) * size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
        sequence.state, sequence.deadline, sequence.exact = state, None, True
        sequence.handoff, sequence.lendable = "never", 0
        return True

    def _look_up(self, sequence: Sequence) -> tuple[list[int], int]:
        """Its cached blocks, and how many of them it could go on from."""
        # The last token is always computed, since its logits are not cached.
        keys = self._keys(sequence)[: (len(sequence.tokens) - 1) // self.config.block_size]
        cached = self.pool.find(keys)
        return cached, self.states.restorable(keys[: len(cached)]) if self.states else len(cached)

    def _keys(self, sequence: Sequence) -> list[bytes]:
        root = b"" if sequence.keys else root_key(self.config.fingerprint, sequence.cache_salt)
        extend_keys(sequence.keys, sequence.tokens, self.config.block_size, root)
        return sequence.keys

    def _grow_running(self) -> list[Sequence]:
        """Returns those that must wait for a block, and the holders that must land to give one."""
        starved = []
        for sequence in list(self.running):
            capacity = len(sequence.blocks) * self.config.block_size
            while sequence.state is State.RUNNING and capacity < self._length(sequence):
                if self.pool.available():
                    sequence.blocks = sequence.blocks + self.pool.allocate(1)
                    break
                youngest = next(s for s in reversed(self.running) if _can_be_preempted(s))
                if youngest.in_flight:
                    starved += [sequence, youngest]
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
            match self._length(sequence) - sequence.scheduled:
                case 0 | -1:
                    in_flight += 1
                case 1:
                    generating.append(sequence)
                case _:
                    prompts.append(sequence)
        return generating[: blocks_for(len(generating) + in_flight, self.config.stages)], prompts

    def _length(self, sequence: Sequence) -> int:
        """With overlap it counts the token that is being sampled, unless that will be the last."""
        length, sampling = len(sequence.tokens), sequence.sampling
        if self.config.overlapped and sampling and sequence.scheduled == length:
            return length + (len(sequence.samples) + 1 < sampling.max_tokens)
        return length

    def _requeue(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._drop_blocks(sequence)
        sequence.state, sequence.computed, sequence.scheduled = State.WAITING, 0, 0
        insort(self.waiting, sequence, key=_precedence)

    def _schedule(self, step: Step, sequence: Sequence, budget: int) -> int:
        start = sequence.scheduled
        tokens = sequence.tokens[start : start + budget] or [-1 - sequence.sample_row]
        if is_last := start + len(tokens) >= len(sequence.tokens):
            sequence.sample_row = step.last_chunks
            step.last_chunks += 1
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
        for index in range(sequence.computed // size, computed // size):
            keys = self._keys(sequence)
            if sequence.exact and self.pool.publish(sequence.blocks[index], keys[index]):
                self.journal.stored(KV_GROUP, keys, sequence.tokens, index)
        if self.states:
            self.states.advance(sequence, computed)
        sequence.computed = computed

    def _drop_blocks(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        if self.states:
            self.states.release(sequence)


def _first_state(sequence: Sequence, cached_tokens: int, block_size: int) -> State:
    nearly_cached = cached_tokens > 0 and len(sequence.tokens) - cached_tokens <= block_size
    if sequence.handoff == "always" or (sequence.handoff == "unless_cached" and not nearly_cached):
        return State.RECEIVING
    lendable = min(sequence.lendable, len(sequence.tokens) - 1)
    return State.BORROWING if lendable > cached_tokens else State.RUNNING


def _precedence(sequence: Sequence) -> tuple[int, int]:
    return sequence.priority, sequence.arrival


def _can_be_preempted(sequence: Sequence) -> bool:
    """Not while a transfer may be reading or writing its blocks."""
    return sequence.state is State.RUNNING and sequence.sampling is not None
