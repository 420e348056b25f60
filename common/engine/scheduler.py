"""Decides what each step computes and who holds which blocks. It touches no tensor.

`fairness` says who goes first: in admission, in the token budget, and in who keeps blocks when they
run out. A sequence gets blocks for all its tokens when it is admitted, so only a generating one
ever needs more.

With a pipeline, several steps are in flight, and they retire in order. A prompt may have a chunk
in each of them, while a generating sequence must wait for its token. With overlap there are two
steps in flight, and the later one names a token by its row in the earlier.

Drafts never keep a request waiting for blocks or slots, and leave prompts half of the spare rows.
"""

import itertools
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from splitserve.common.cache.layout import blocks_for
from splitserve.common.engine import fairness
from splitserve.common.engine.fairness import Backlog, can_be_preempted, precedence
from splitserve.common.engine.prefixes import Capacity, Match, PrefixCache
from splitserve.common.engine.sequence import Sequence, State
from splitserve.common.engine.states import FEWEST_SLOTS
from splitserve.common.engine.step import NO_SLOT, SPARE_LOGIT_ROWS, Ask, Chunk, Outcome
from splitserve.common.errors import OverloadedError
from splitserve.common.speculation.counts import DraftCounts
from splitserve.common.speculation.state import DraftJob


@dataclass(frozen=True, slots=True)
class SchedulerConfig:
    block_size: int
    max_batch_tokens: int
    max_running: int
    max_queue: int
    fingerprint: bytes = b""
    stages: int = 1
    overlapped: bool = False
    max_drafts: int = 0  # in one chunk

    @property
    def depth(self) -> int:
        """How many steps may be in flight."""
        return 2 if self.overlapped else self.stages


@dataclass(slots=True)
class Step:
    chunks: dict[Sequence, Chunk] = field(default_factory=dict)
    asks: list[Ask] = field(default_factory=list)  # one for each chunk that needs logits
    draft_jobs: list[DraftJob] = field(default_factory=list)  # one for each chunk, or none
    admitted: list[Sequence] = field(default_factory=list)
    paused: list[Sequence] = field(default_factory=list)
    # Sequences that wait for a block, or that must land so that they can be preempted.
    held_back: list[Sequence] = field(default_factory=list)
    tokens: int = 0
    logit_rows: int = 0
    spare_rows: int = SPARE_LOGIT_ROWS
    spare_drafts: int = 0

    @property
    def computes_prompts(self) -> bool:
        return any(len(chunk.tokens) - chunk.drafts > 1 for chunk in self.chunks.values())


class _Need(NamedTuple):
    blocks: int  # new ones
    hits: list[bytes]  # the keys of cached blocks that it will hold
    states: list[bytes]  # and of the cached state that it starts from


class Scheduler:
    def __init__(self, config: SchedulerConfig, capacity: Capacity) -> None:
        self.config = config
        self.cache = cache = PrefixCache(capacity, config.block_size, config.fingerprint)
        self.pool, self.states, self.journal = cache.pool, cache.states, cache.journal
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.suspended = False  # nothing is admitted, and whatever generates is parked
        self.preemptions = 0
        self.rejections = 0
        self.tokens_looked_up = 0
        self.tokens_found = 0
        self.draft_counts = DraftCounts()
        self._arrivals = itertools.count()

    @property
    def queued_tokens(self) -> int:
        """Of the prompts that will be computed here, as far as is known before their admission."""
        waiting = (s.prompt_length for s in self.waiting if s.handoff == "never")
        running = (s.prompt_length - s.computed for s in self.running if s.state is State.RUNNING)
        return sum(waiting) + sum(max(0, tokens) for tokens in running)

    @property
    def stuck(self) -> Sequence | None:
        """With no step to run: the sequence, if any, that only waits for other workers keep out.

        Those are reads in quarantine, and handoffs. A handoff may be waiting for the very worker
        that waits for one of our exports, so an export gives way.
        """
        if self.suspended or any(s.state is not State.RECEIVING for s in self.running):
            return None
        return next((s for s in self.waiting if not self.running or s.sampling is None), None)

    def add(self, sequence: Sequence) -> None:
        """Its siblings follow once it has computed their prompt."""
        limit = self.config.max_running + self.config.max_queue
        if (accepted := len(self.running) + len(self.waiting)) >= limit:
            # A request's choices count as one, or a few requests could shut all others out.
            accepted = len({other.arrival for other in self.running + self.waiting})
        if accepted >= limit and not sequence.resumed:
            self.rejections += 1
            raise OverloadedError(
                f"the worker is full: {accepted} requests (--max-running plus --max-queue)"
            )
        sequence.arrival = next(self._arrivals)
        sequence.choices = 1 + len(sequence.siblings)
        for sibling in sequence.siblings:
            sibling.state, sibling.scoring = State.UNBORN, None
            sibling.arrival, sibling.choices = sequence.arrival, sequence.choices
        self._enqueue(sequence)

    def release(self, sequence: Sequence) -> None:
        """The one way out, however a sequence ends. Safe to repeat, and in the midst of a step."""
        self._branch(sequence)
        if sequence.state is State.WAITING:
            self.waiting.remove(sequence)
        elif sequence.state not in (State.RELEASED, State.UNBORN):
            self.running.remove(sequence)
        sequence.state = State.RELEASED
        if not sequence.in_flight:
            self._drop_blocks(sequence)

    def next_step(self) -> Step:
        step, budget = Step(), self.config.max_batch_tokens
        self._set_aside(step)
        self._grow_running(step)
        if self.waiting and not (step.held_back or self.suspended):
            self._admit_waiting(step)
        generating, prompts = self._ready(without=step.held_back)
        # Half is kept for prompts, which need logits too if they are scored.
        spare = min(budget - len(generating), SPARE_LOGIT_ROWS)
        step.spare_drafts = spare // 2 if prompts or self.waiting else spare
        # Generating sequences come first, so that a long prompt cannot stall their streams.
        urgency = min((sequence.priority for sequence in prompts or generating), default=0)
        for sequence in fairness.before_prompts(generating, budget, urgency):
            self._schedule(step, sequence)
        for _, equals in itertools.groupby(prompts, lambda prompt: prompt.priority):
            for sequence, reserved in fairness.share_tokens(list(equals), budget - step.tokens):
                self._schedule(step, sequence, reserved)
        for sequence in generating:
            if sequence not in step.chunks:
                self._schedule(step, sequence)
        return step

    def commit(self, step: Step, outcomes: list[Outcome]) -> None:
        """Retires the oldest step in flight. Takes one outcome for each ask."""
        remaining = iter(outcomes)
        for sequence, chunk in step.chunks.items():
            if chunk.logit_rows:
                self._take(sequence, chunk, next(remaining))
            stop = self._reject_drafts(sequence, chunk) if chunk.drafts else chunk.stop
            if stop <= len(sequence.tokens):  # or it ran on a token that it ended without
                self.cache.publish(sequence, stop)
            sequence.computed = stop
            self._settle(sequence)

    def complete_draw(self, sequence: Sequence) -> None:
        """Its `drawers` have their next tokens."""
        sequence.logits = b""
        if sequence.state is State.DRAWING:
            sequence.state = State.RUNNING
            self._settle(sequence)

    def complete_handoff(self, sequence: Sequence, stop: int, exact: bool = True) -> None:
        """The owner has confirmed its lease, so what was read counts as computed."""
        if sequence.state is not State.RELEASED:
            sequence.exact &= exact
            self.cache.publish(sequence, stop)
            sequence.scheduled = sequence.computed = stop
            sequence.state = State.RUNNING
            self._settle(sequence)

    def abandon_handoff(self, sequence: Sequence) -> None:
        """Goes back to the queue, for other blocks: a read may still land in these."""
        if sequence.finished or sequence.state is State.RELEASED:
            self.release(sequence)
        else:
            self._requeue(sequence)
            sequence.cached_tokens, sequence.borrowed_tokens = None, 0

    def _take(self, sequence: Sequence, chunk: Chunk, outcome: Outcome) -> None:
        if sequence.state is not State.RUNNING:
            return
        if outcome.scores:
            sequence.score(chunk.stop - chunk.logit_rows, outcome.scores)
        if outcome.logits and not sequence.finished:
            sequence.logits = outcome.logits
            sequence.state = State.DRAWING if sequence.sampling else State.EXPORTING
        for sample in outcome.samples:
            if not sequence.finished:
                sequence.append(sample)

    def _reject_drafts(self, sequence: Sequence, chunk: Chunk) -> int:
        """Takes back the positions of those that it did not keep. Returns where the rest end."""
        certain = chunk.stop - chunk.drafts
        sequence.scheduled = stop = max(certain, len(sequence.tokens) - 1)
        for counts in (sequence.speculation.counts, self.draft_counts):
            counts.add(chunk.drafts, stop - certain)
        if self.states:
            self.states.keep(sequence, stop)
        return stop

    def _settle(self, sequence: Sequence) -> None:
        if sequence.finished or sequence.state is State.RELEASED:
            self.release(sequence)
        elif sequence.state is State.RUNNING and sequence.computed >= sequence.prompt_length:
            self._branch(sequence)

    def _branch(self, first: Sequence) -> None:
        """Its siblings share its blocks if they can, and otherwise look for them in the cache."""
        while first.siblings:
            sibling = first.siblings.pop(0)
            if sibling.finished or sibling.state is State.RELEASED:
                sibling.state = State.RELEASED
            elif not self._fork(first, sibling):
                self._enqueue(sibling)

    def _fork(self, first: Sequence, sibling: Sequence) -> bool:
        stop = first.prompt_length
        full, rest = divmod(stop, self.config.block_size)
        if not (first.blocks and first.computed == stop == len(sibling.tokens) - 1):
            return False
        if len(self.running) >= self.config.max_running or not self.pool.available():
            return False
        if self.states and not self.states.fork(first, sibling):
            return False
        self.pool.hold(shared := first.blocks[:full])
        sibling.blocks = [*shared, self.pool.duplicate(first.blocks[full])] if rest else shared
        sibling.keys = first.keys[:full]
        sibling.scheduled = sibling.computed = sibling.cached_tokens = stop
        sibling.speculation.cached = min(first.speculation.cached, stop)
        sibling.state, sibling.exact, sibling.lendable = State.RUNNING, first.exact, 0
        insort(self.running, sibling, key=precedence)
        return True

    def _admit_waiting(self, step: Step) -> None:
        config, waiting, running = self.config, self.waiting, self.running
        backlog = Backlog(running, config.max_batch_tokens, config.stages, config.block_size)
        overtakers = fairness.overtakers(waiting)

        def is_short(sequence: Sequence) -> bool:
            return sequence.priority <= waiting[0].priority and backlog.dwarfs(sequence)

        for sequence in overtakers:
            if is_short(sequence):
                self._admit(step, sequence, backlog)
        while waiting and self._admit(step, waiting[0], backlog):
            pass
        for sequence in overtakers:
            if sequence.state is State.WAITING and sequence is not (head := waiting[0]):
                may_go = is_short(sequence) or fairness.may_overtake(sequence, head, running)
                if (may_go or any(self._victims(sequence))) and self._admit(
                    step, sequence, backlog
                ):
                    head.overtaken_by += sequence.expected_tokens

    def _admit(self, step: Step, sequence: Sequence, backlog: Backlog) -> bool:
        if step.held_back:
            return False
        size, match = self.config.block_size, self.cache.look_up(sequence)
        state = _first_state(sequence, match, size)
        if state is not State.RECEIVING and not backlog.leaves_tokens(sequence, match):
            return False
        # A handoff brings the recurrent state, so all the cached blocks are of use to it.
        start = match.stored if state is State.RECEIVING else match.usable
        hits = match.keys[: blocks_for(start, size)]
        missing = blocks_for(len(sequence.tokens), size) - len(hits)
        source = match.state_key if state is State.RUNNING else b""
        if not self._make_room(step, sequence, _Need(missing, hits, [source] if source else [])):
            held = sum(map(self.pool.is_held, hits))
            sequence.expected_tokens = max(1, len(sequence.tokens) - held * size)
            return False
        if self.states:
            self.states.admit(sequence, source, start, match.stored)
            if state is State.RECEIVING:
                sequence.wanted_checkpoint = self.states.missing_checkpoint(sequence)

        self.waiting.remove(sequence)
        insort(self.running, sequence, key=precedence)
        sequence.speculation.cached = self.cache.drafter_stop(hits, start)
        sequence.speculation.noted_blocks = 0
        sequence.blocks = self.cache.claim(hits) + self.pool.allocate(missing)
        sequence.scheduled = sequence.computed = start
        if sequence.cached_tokens is None:
            sequence.cached_tokens = start
            self.tokens_looked_up += len(sequence.tokens)
            self.tokens_found += start
        sequence.state, sequence.exact = state, match.exact
        sequence.handoff, sequence.lendable, sequence.parked_at = "never", 0, 0
        step.admitted.append(sequence)
        backlog.add(sequence)
        return True

    def _make_room(self, step: Step, sequence: Sequence, need: _Need) -> bool:
        """Preempts as few as it takes, and none if all who must give way would not be enough."""
        if self._has_room(need, without=[]):
            return True
        victims = [victim for victim in self._victims(sequence) if victim not in step.admitted]
        if not (victims and self._has_room(need, victims)):
            return False
        count = bisect_left(
            range(len(victims)), True, key=lambda count: self._has_room(need, victims[:count])
        )
        return self._preempt(step, victims[:count])

    def _has_room(self, need: _Need, without: list[Sequence]) -> bool:
        if len(self.running) - len(without) >= self.config.max_running:
            return False
        if self.states and not self.states.has_room(need.states, without):
            return False
        # A spare block for each sequence that may grow, or it would preempt this one at once.
        spare = sum(other.sampling is not None for other in self.running) - len(without)
        freed = self.pool.freed_by((b for other in without for b in other.blocks), need.hits)
        return need.blocks + spare <= self.pool.available(claiming=need.hits) + freed

    def _set_aside(self, step: Step) -> None:
        """Parks the sequences that are pausing or suspended, once they are between two steps."""
        for sequence in list(self.running):
            if sequence.in_flight or not can_be_preempted(sequence):
                continue
            if sequence.pausing and sequence.generated and _is_generating(sequence):
                self.cache.park(sequence)
                self.release(sequence)
                step.paused.append(sequence)
            elif self.suspended:
                self.cache.park(sequence)
                self._requeue(sequence)

    def _grow_running(self, step: Step) -> None:
        for sequence in list(self.running):
            capacity = len(sequence.blocks) * self.config.block_size
            while sequence.state is State.RUNNING and capacity < self._length(sequence):
                if self.pool.available():
                    sequence.blocks = sequence.blocks + self.pool.allocate(1)
                    break
                youngest = next(s for s in reversed(self.running) if can_be_preempted(s))
                # Or the youngest would only come back, and preempt that one itself.
                if not self._preempt(step, [next(self._victims(youngest), youngest)]):
                    step.held_back.append(sequence)
                    break

    def _victims(self, claimant: Sequence) -> Iterator[Sequence]:
        return fairness.victims(claimant, self.running, self.config.max_running)

    def _preempt(self, step: Step, victims: list[Sequence]) -> bool:
        """All or none. While one is in a step, they are kept out of further ones."""
        if any(victim.in_flight for victim in victims):
            step.held_back += victims
            return False
        for victim in victims:
            victim.preemptions += 1
            self.preemptions += 1
            self.cache.park(victim)
            self._requeue(victim)
        return True

    def _ready(self, without: list[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
        """One stage's share of the generating sequences, and the unfinished prompts."""
        generating, prompts, in_flight = [], [], 0
        for sequence in self.running:
            if sequence.state is not State.RUNNING or sequence in without:
                continue
            if self.suspended and sequence.sampling:
                continue
            match self._length(sequence) - sequence.scheduled:
                case 1:
                    generating.append(sequence)
                case left if left > 1:
                    prompts.append(sequence)
                case _:
                    in_flight += 1
        return generating[: blocks_for(len(generating) + in_flight, self.config.stages)], prompts

    def _length(self, sequence: Sequence) -> int:
        """With overlap it counts the token that is being drawn, if the step is sure to give one."""
        length, sampling = len(sequence.tokens), sequence.sampling
        if self.config.overlapped and sampling and sequence.scheduled == length:
            unsure = sequence.grammar or sequence.siblings or sequence.pausing
            return length + (not unsure and sequence.generated + 1 < sampling.max_tokens)
        return length

    def _requeue(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._drop_blocks(sequence)
        sequence.computed = sequence.scheduled = 0
        self._enqueue(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        sequence.state, sequence.overtaken_by = State.WAITING, 0
        sequence.expected_tokens = len(sequence.tokens) - self.cache.look_up(sequence).usable
        insort(self.waiting, sequence, key=precedence)

    def _schedule(self, step: Step, sequence: Sequence, reserved: int = 0) -> None:
        start, known = sequence.scheduled, len(sequence.tokens)
        most = max(0, self.config.max_batch_tokens - step.tokens - reserved)
        stop = min(start + most, max(known, start + 1))
        scored: tuple[int, ...] = ()
        if sequence.is_scoring and start < known:
            first = max(start, len(sequence.scores))
            stop = min(stop, first + step.spare_rows)
            scored = tuple(sequence.tokens[first + 1 : stop + 1])
        if stop == start:
            return
        picker = sequence.picker if stop >= known and _draws_in_step(sequence) else None
        speculates = self.config.max_drafts and picker and start == known - 1
        drafts = self._take_drafts(step, sequence) if speculates else []
        tokens = (sequence.tokens[start:stop] or [-1 - sequence.sample_row]) + drafts
        rows, stop = len(scored) + (stop >= known) + len(drafts), stop + len(drafts)
        slots = self.states.schedule(sequence, stop, len(drafts)) if self.states else (NO_SLOT, ())
        chunk = Chunk(tokens, start, sequence.blocks, rows, *slots, len(drafts))
        step.chunks[sequence] = chunk
        if self.config.max_drafts:
            job = DraftJob(sequence.speculation, sequence.tokens, min(stop, known), chunk.blocks)
            if speculates:
                job.picker, job.ask, job.room = picker, len(step.asks), self._room(sequence)
                job.end = sequence.last_position
            step.draft_jobs.append(job)
        if rows:
            step.asks.append(Ask(chunk, known, picker, scored, sequence.scoring or 0))
        step.tokens += len(tokens)
        step.logit_rows += rows
        step.spare_rows -= len(scored) + len(drafts)
        sequence.scheduled, sequence.sample_row = stop, step.logit_rows - 1

    def _take_drafts(self, step: Step, sequence: Sequence) -> list[int]:
        """It also gets blocks for the drafts of the step after."""
        assert sequence.sampling is not None
        known = len(sequence.tokens)
        drafts = sequence.speculation.drafts_after(known)
        last = sequence.prompt_length + sequence.sampling.max_tokens - 1
        reach = min(known + len(drafts) + 1 + self.config.max_drafts, last)
        missing = blocks_for(reach, self.config.block_size) - len(sequence.blocks)
        if 0 < missing <= self.pool.available() - len(self.running) + 1:
            sequence.blocks = sequence.blocks + self.pool.allocate(missing)
        most = min(step.spare_drafts, step.spare_rows, self._room(sequence) - known)
        if self.states:
            most = min(most, self.states.spare_for_drafts - FEWEST_SLOTS * bool(self.waiting))
        drafts = drafts[: max(0, most)]
        step.spare_drafts -= len(drafts)
        return drafts

    def _room(self, sequence: Sequence) -> int:
        return min(sequence.last_position, len(sequence.blocks) * self.config.block_size)

    def _drop_blocks(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        if self.states:
            self.states.release(sequence)


def _first_state(sequence: Sequence, match: Match, block_size: int) -> State:
    if match.usable and match.usable == sequence.parked_at:
        return State.RUNNING
    nearly_cached = match.usable > 0 and len(sequence.tokens) - match.usable <= block_size
    if sequence.handoff == "always" or (sequence.handoff == "unless_cached" and not nearly_cached):
        return State.RECEIVING
    lendable = 0 if sequence.is_scoring else min(sequence.lendable, len(sequence.tokens) - 1)
    return State.BORROWING if lendable > match.usable else State.RUNNING


def _is_generating(sequence: Sequence) -> bool:
    return sequence.computed == len(sequence.tokens) - 1


def _draws_in_step(sequence: Sequence) -> bool:
    """Several choices' first tokens come from one row, and a step has no room to repeat it."""
    if sequence.siblings and not sequence.generated:
        return False
    return sequence.sampling is not None and sequence.sampling.max_tokens > 0
