"""Decides who runs and what each step computes. It touches no tensor.

`tenants` and then `fairness` say who goes first: in admission, in the token budget, and in who
keeps blocks when they run out. A sequence is admitted only when the cache can see it through all
its tokens, so only a generating one ever has to preempt for more.

With a pipeline, several steps are in flight, and they retire in order. A prompt may have a chunk
in each of them, while a generating sequence must wait for its token. With overlap there are two
steps in flight, and the later one names a token by its row in the earlier. A chunk may end with
draft tokens, of which it keeps those that turn out to be right.
"""

import heapq
import itertools
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from splitserve.common.base.errors import OverloadedError
from splitserve.common.base.shares import has_room
from splitserve.common.cache.layout import blocks_for
from splitserve.common.scheduler import fairness
from splitserve.common.scheduler.batching import Batcher, DraftSource, Step
from splitserve.common.scheduler.cache_manager import Admission, CacheManager, Match
from splitserve.common.scheduler.fairness import Backlog, can_be_preempted, precedence
from splitserve.common.scheduler.request import RemoteState
from splitserve.common.scheduler.sequence import Sequence, State
from splitserve.common.scheduler.step import Chunk, ChunkOutput
from splitserve.common.scheduler.tenants import Tenants
from splitserve.common.telemetry.draft_counts import DraftCounts

_INBOUND = State.RECEIVING, State.BORROWING
_MOST_TENANTS = 8  # that one step tries in vain to admit


@dataclass(frozen=True, slots=True)
class SchedulerConfig:
    block_size: int
    max_batch_tokens: int
    max_running: int
    max_queue: int
    stages: int = 1
    overlapped: bool = False


@dataclass
class Totals:
    """Since the engine's start. Its loop counts the steps."""

    steps: int = 0
    step_seconds: float = 0.0
    prompt_seconds: float = 0.0
    step_tokens: int = 0
    tokens_looked_up: int = 0
    tokens_found: int = 0
    preemptions: int = 0
    rejections: int = 0
    drafts: DraftCounts = field(default_factory=DraftCounts)

    def count_step(self, step: Step, seconds: float) -> None:
        self.steps += 1
        self.step_seconds += seconds
        self.step_tokens += step.tokens
        self.prompt_seconds += seconds * step.prompt_tokens / max(1, step.tokens)


class Scheduler:
    def __init__(
        self, config: SchedulerConfig, cache: CacheManager, draft_source: DraftSource | None = None
    ) -> None:
        self.config = config
        self.cache = cache
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.suspended = False  # nothing is admitted, and whatever generates is parked
        self.totals = Totals()
        self.to_encode: list[Sequence] = []  # whoever gets their features takes them from here
        self._draft_source = draft_source
        self._arrivals = itertools.count()
        self._newest: Step | None = None  # in flight
        pool_tokens = cache.pools[0].total * config.block_size
        self._tenants = Tenants(config.max_running, pool_tokens, config.max_batch_tokens)

    @property
    def depth(self) -> int:
        """How many steps may be in flight now."""
        if not self.config.overlapped:
            return self.config.stages
        if (step := self._newest) is None:
            return 2
        return 2 if step.is_overlapped and self._may_overlap(step) else 1

    @property
    def queued_tokens(self) -> int:
        """Of the prompts that will be computed here, as far as is known before their admission."""
        waiting = (s.prompt_length for s in self.waiting if s.remote.handoff == "never")
        here = State.RUNNING, State.ENCODING
        running = (s.prompt_length - s.computed for s in self.running if s.state in here)
        return sum(waiting) + sum(max(0, tokens) for tokens in running)

    @property
    def generating(self) -> int:
        return sum(s.generated > 0 for s in self.running)

    @property
    def stuck(self) -> Sequence | None:
        """With no step to run: the sequence, if any, that only waits for other workers keep out.

        Those are reads in quarantine, and handoffs. A handoff may be waiting for the very worker
        that waits for one of our exports, so an export gives way.
        """
        if self.suspended or any(s.state is not State.RECEIVING for s in self.running):
            return None
        return next((s for s in self.waiting if not (self.running and s.request.sampling)), None)

    def add(self, sequence: Sequence) -> None:
        """Its siblings follow once it has computed their prompt."""
        limit = self.config.max_running + self.config.max_queue
        if len(self.running) + len(self.waiting) >= limit and not sequence.request.resumed:
            # A request's choices count as one, or a few requests could shut all others out.
            requests = {other.arrival: other.request.share for other in self.running + self.waiting}
            if not has_room(limit, Counter(requests.values()), sequence.request.share):
                self.totals.rejections += 1
                raise OverloadedError(
                    f"the worker is full: {limit} requests (--max-running plus --max-queue)"
                )
        self._tenants.note(sequence.request.share)
        arrival, choices = next(self._arrivals), [sequence, *sequence.siblings]
        for choice in choices:
            choice.arrival, choice.queueing.choices = arrival, len(choices)
        self._enqueue(sequence)

    def release(self, sequence: Sequence) -> None:
        """The one way out, however a sequence ends. Safe to repeat, and in the midst of a step."""
        self._branch(sequence)
        if sequence.state is State.WAITING:
            self.waiting.remove(sequence)
        elif sequence.state not in (State.RELEASED, State.AWAITING_FORK):
            self.running.remove(sequence)
        sequence.state = State.RELEASED
        if not sequence.in_flight:
            self.cache.release(sequence)

    def next_step(self) -> Step:
        step, config = Step(), self.config
        self._set_aside(step)
        self._grow_running(step)
        if self.waiting and not (step.held_back or self.suspended):
            if self._tenants.are_several:
                self._admit_by_share(step)
            else:
                self._admit_waiting(step, self.waiting, self.running)
        demand = len(self.running), bool(self.waiting)
        batcher = Batcher(step, self.cache, config.max_batch_tokens, self._draft_source, *demand)
        ready = self._ready(self.running, without=step.held_back)
        if self._tenants.are_several:
            batcher.fill(*self._tenants.take_turns(*ready))
            self._tenants.charge(step.chunks)
            if step.chunks:
                self._tenants.count_step(itertools.chain(self.running, self.waiting))
        else:
            batcher.fill(*ready, config.max_batch_tokens)
        if step.chunks:
            step.is_overlapped = config.overlapped and self._may_overlap(step)
            self._newest = step
        return step

    def commit(self, step: Step, outputs: list[ChunkOutput]) -> None:
        """Retires the oldest step in flight. Takes one output for each logits request.

        It runs for every token that is generated, so it makes no call that would do nothing.
        """
        remaining, size = iter(outputs), self.config.block_size
        running, has_slots = State.RUNNING, self.cache.slots is not None
        for sequence, chunk in step.chunks.items():
            stop = chunk.start + (count := len(chunk.tokens))
            if chunk.logit_rows:
                result = next(remaining)
                if sequence.state is running:
                    if result.scores or result.logits:
                        _take_prompt_output(sequence, chunk, result)
                    sequence.extend(result.samples)
                if chunk.drafts:
                    stop = self._reject_drafts(sequence, chunk)
            has_news = has_slots or stop % size < count  # it has filled a block
            if has_news and stop <= len(sequence.tokens):  # or it ended without that token
                self.cache.advance(sequence, stop)
            sequence.computed = stop
            output = sequence.output
            is_over = output.finish_reason or output.error or sequence.state is not running
            if is_over or sequence.siblings:
                self._settle(sequence)
        if step is self._newest:
            self._newest = None

    def complete_sampling(self, sequence: Sequence) -> None:
        """The choices that share its logits have their next tokens."""
        sequence.output.logits = b""
        if sequence.state is State.SAMPLING:
            sequence.state = State.RUNNING
            self._settle(sequence)

    def complete_handoff(self, sequence: Sequence, stop: int, exact: bool = True) -> None:
        """The owner has confirmed its lease, so what was read counts as computed."""
        if sequence.state is not State.RELEASED:
            sequence.cache.exact &= exact
            self.cache.advance(sequence, stop)
            sequence.scheduled = sequence.computed = stop
            self._begin_computing(sequence)
            self._settle(sequence)

    def complete_encoding(self, sequence: Sequence) -> None:
        """It has the features that it lacked, or an error."""
        if sequence.state is State.ENCODING:
            sequence.state = State.RUNNING
            self._settle(sequence)

    def abandon_handoff(self, sequence: Sequence) -> None:
        """Goes back to the queue, for other blocks: a read may still land in these."""
        if sequence.finished or sequence.state is State.RELEASED:
            self.release(sequence)
        else:
            self._requeue(sequence)
            sequence.counters.cached_tokens, sequence.counters.borrowed_tokens = None, 0

    def _begin_computing(self, sequence: Sequence) -> None:
        sequence.state = State.RUNNING
        if sequence.images.lacking(sequence.computed):
            sequence.state = State.ENCODING
            self.to_encode.append(sequence)

    def _may_overlap(self, step: Step) -> bool:
        return not (self._draft_source and self._draft_source.prevents_overlap(step))

    def _reject_drafts(self, sequence: Sequence, chunk: Chunk) -> int:
        """Takes back the positions of those that it did not keep. Returns where the rest end."""
        certain = chunk.stop - chunk.drafts
        sequence.scheduled = stop = max(certain, len(sequence.tokens) - 1)
        for counts in (sequence.counters.drafts, self.totals.drafts):
            counts.add(chunk.drafts, stop - certain)
        if self.cache.slots:
            self.cache.slots.rewind(sequence, stop)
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
                continue
            # Or each would hash the prompt again, and all in one step.
            sibling.cache.keys = first.cache.keys[: first.prompt_length // self.config.block_size]
            if not self._fork(first, sibling):
                self._enqueue(sibling)

    def _fork(self, first: Sequence, sibling: Sequence) -> bool:
        stop = first.prompt_length
        # A transfer has already moved its windows on to where that ends.
        if first.state in _INBOUND or not first.computed == stop == len(sibling.tokens) - 1:
            return False
        if len(self.running) >= self.config.max_running or not self.cache.fork(first, sibling):
            return False
        sibling.scheduled = sibling.computed = sibling.counters.cached_tokens = stop
        sibling.state, sibling.remote = State.RUNNING, RemoteState()
        sibling.cache.exact = first.cache.exact
        insort(self.running, sibling, key=precedence)
        return True

    def _admit_by_share(self, step: Step) -> None:
        """One request at a time, as each changes which tenant holds the least."""
        tenants, tried, passed = self._tenants, set[str](), list[Sequence]()

        def may_admit(sequence: Sequence) -> bool:
            return len(step.admitted) == before and tenants.may_admit(sequence, own, passed)

        queues = tenants.queues(self.waiting, self.running)
        while queues and len(tried) < _MOST_TENANTS:
            *_, queue, own = heapq.heappop(queues)
            before, preemptions = len(step.admitted), self.totals.preemptions
            self._admit_waiting(step, queue, own, may_admit)
            if len(step.admitted) == before:
                tried.add(queue[0].tenant)
                passed += [head for head in queue[:1] if head in step.crowded_out]
                continue
            queue.remove(admitted := step.admitted[-1])
            insort(own, admitted, key=precedence)
            for head in passed:
                head.queueing.overtaken_by += admitted.queueing.expected_tokens
            if self.totals.preemptions > preemptions:
                untried = [sequence for sequence in self.waiting if sequence.tenant not in tried]
                queues = tenants.queues(untried, self.running)
            elif queue:
                heapq.heappush(queues, tenants.queue(queue, own))

    def _admit_waiting(
        self,
        step: Step,
        waiting: list[Sequence],
        running: list[Sequence],
        may_admit: Callable[[Sequence], bool] = lambda _: True,
    ) -> None:
        """Takes one tenant's sequences."""
        config = self.config
        if len(self.running) >= config.max_running and not (
            fairness.has_victims(running, min([s.priority for s in waiting]))
            or (len(running) < len(self.running) and any(self._victims(waiting[0])))
        ):
            return
        generating, prompts = self._ready(running, without=[])
        prompts += [sequence for sequence in running if sequence.state in _INBOUND]
        backlog = Backlog(generating, prompts, config.max_batch_tokens, self.cache)

        def admit(sequence: Sequence) -> bool:
            return may_admit(sequence) and self._admit(step, backlog, sequence)

        fairness.admit_in_order(waiting, running, config.max_running, backlog, admit)

    def _admit(self, step: Step, backlog: Backlog, sequence: Sequence) -> bool:
        if step.held_back:
            return False
        size, match = self.config.block_size, self.cache.look_up(sequence)
        state = _first_state(sequence, match, size)
        if state is not State.RECEIVING and not backlog.has_budget_for(sequence, match):
            return False
        admission = self.cache.plan(sequence, match, state)
        if not self._make_room(step, sequence, admission):
            shared = self.cache.shared_tokens(admission)
            sequence.queueing.expected_tokens = max(1, len(sequence.tokens) - shared)
            step.crowded_out.append(sequence)
            return False

        self.waiting.remove(sequence)
        insort(self.running, sequence, key=precedence)
        self.cache.admit(sequence, admission)
        sequence.scheduled = sequence.computed = start = admission.start.position
        if sequence.counters.cached_tokens is None:
            sequence.counters.cached_tokens = start
            self.totals.tokens_looked_up += len(sequence.tokens)
            self.totals.tokens_found += start
        sequence.state, sequence.cache.exact = state, match.exact
        if state is State.RUNNING:
            self._begin_computing(sequence)
        sequence.remote, sequence.cache.parked_at = RemoteState(), 0
        step.admitted.append(sequence)
        backlog.prompts.append(sequence)
        return True

    def _make_room(self, step: Step, sequence: Sequence, need: Admission) -> bool:
        """Preempts as few as it takes, and none if all who must give way would not be enough."""
        if self._has_room(need, without=[]):
            return True
        candidates = (victim for victim in self._victims(sequence) if victim not in step.admitted)
        # Their number doubles, as one or two mostly do, and it is dear to count the blocks of all.
        victims: list[Sequence] = []
        while not (victims and self._has_room(need, victims)):
            if not (more := list(itertools.islice(candidates, len(victims) + 1))):
                return False
            victims += more
        count = bisect_left(
            range(len(victims)), True, key=lambda count: self._has_room(need, victims[:count])
        )
        return self._preempt(step, victims[:count])

    def _has_room(self, need: Admission, without: list[Sequence]) -> bool:
        if len(self.running) - len(without) >= self.config.max_running:
            return False
        growing = sum(other.request.sampling is not None for other in self.running) - len(without)
        return self.cache.has_room(need, without, growing)

    def _set_aside(self, step: Step) -> None:
        """Parks the sequences that are pausing or suspended, once they are between two steps."""
        for sequence in [s for s in self.running if s.pausing or self.suspended]:
            if sequence.in_flight or not can_be_preempted(sequence):
                continue
            is_generating = sequence.generated and sequence.computed == len(sequence.tokens) - 1
            if (leaves := sequence.pausing and is_generating) or self.suspended:
                self.cache.park(sequence)
                step.parked.append(sequence)
                if leaves:
                    self.release(sequence)
                else:
                    self._requeue(sequence)

    def _grow_running(self, step: Step) -> None:
        generating, _, _ = self._classify([s for s in self.running if s.scheduled == s.cache.room])
        for sequence in generating:
            while sequence.state is State.RUNNING:
                if self.cache.grow(sequence, sequence.cache.room + 1):
                    break
                youngest = self._tenants.greediest([*filter(can_be_preempted, self.running)])[-1]
                # Or the youngest would only come back, and preempt that one itself.
                if not self._preempt(step, [next(self._victims(youngest), youngest)]):
                    step.held_back.append(sequence)
                    break

    def _victims(self, claimant: Sequence) -> Iterator[Sequence]:
        return self._tenants.victims(claimant, self.running)

    def _preempt(self, step: Step, victims: list[Sequence]) -> bool:
        """All or none. While one is in a step, they are kept out of further ones."""
        if any(victim.in_flight for victim in victims):
            step.held_back += victims
            return False
        for victim in victims:
            victim.counters.preemptions += 1
            self.totals.preemptions += 1
            self.cache.park(victim)
            self._requeue(victim)
        return True

    def _ready(
        self, candidates: list[Sequence], without: list[Sequence]
    ) -> tuple[list[Sequence], list[Sequence]]:
        """One stage's share of the generating sequences, and the unfinished prompts."""
        if without or self.suspended:
            held_back = set(without)
            held_back.update(s for s in candidates if self.suspended and s.request.sampling)
            candidates = [sequence for sequence in candidates if sequence not in held_back]
        generating, prompts, in_flight = self._classify(candidates)
        return generating[: blocks_for(len(generating) + in_flight, self.config.stages)], prompts

    def _classify(self, sequences: list[Sequence]) -> tuple[list[Sequence], list[Sequence], int]:
        """Those with one token to compute, those with a prompt, and how many wait for a step."""
        generating: list[Sequence] = []
        prompts: list[Sequence] = []
        in_flight = 0
        running, overlapped = State.RUNNING, self.config.overlapped
        for sequence in sequences:
            if sequence.state is not running:
                continue
            left = len(sequence.tokens) - (scheduled := sequence.scheduled)
            if left > 0:
                is_prompt = left > 1 or scheduled < sequence.prompt_length
                (prompts if is_prompt else generating).append(sequence)
            # It runs ahead on the token that is being drawn, if the step is sure to give one.
            elif (
                overlapped
                and not (left or sequence.request.grammar or sequence.siblings or sequence.pausing)
                and scheduled < sequence.last_position
            ):
                generating.append(sequence)
            else:
                in_flight += 1
        return generating, prompts, in_flight

    def _requeue(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.cache.release(sequence)
        sequence.computed = sequence.scheduled = 0
        sequence.images.features.clear()  # the weights may change before it comes back
        self._enqueue(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        sequence.state, sequence.queueing.overtaken_by = State.WAITING, 0
        cached = self.cache.look_up(sequence).usable
        sequence.queueing.expected_tokens = len(sequence.tokens) - cached
        insort(self.waiting, sequence, key=precedence)


def _first_state(sequence: Sequence, match: Match, block_size: int) -> State:
    if match.usable and match.usable == sequence.cache.parked_at:
        return State.RUNNING
    nearly_cached = match.usable > 0 and len(sequence.tokens) - match.usable <= block_size
    nearly_cached &= match.usable >= sequence.request.images_end
    remote = sequence.remote
    if remote.handoff == "always" or (remote.handoff == "unless_cached" and not nearly_cached):
        return State.RECEIVING
    lendable = 0 if sequence.is_scoring else min(remote.lendable, len(sequence.tokens) - 1)
    return State.BORROWING if lendable > match.usable else State.RUNNING


def _take_prompt_output(sequence: Sequence, chunk: Chunk, output: ChunkOutput) -> None:
    if output.scores:
        sequence.score(chunk.stop - chunk.logit_rows, output.scores)
    if output.logits and not sequence.finished:
        sequence.output.logits = output.logits
        sequence.state = State.SAMPLING if sequence.request.sampling else State.EXPORTING
