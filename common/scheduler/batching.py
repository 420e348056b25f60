"""Fills a step with chunks of the sequences that are ready. It touches no tensor.

Drafts never keep a request waiting for blocks or slots, and leave prompts half of the spare rows.
"""

import itertools
from dataclasses import dataclass, field
from typing import Protocol

from splitserve.common.base.spans import Span
from splitserve.common.scheduler import fairness
from splitserve.common.scheduler.cache_manager import CacheManager
from splitserve.common.scheduler.sequence import Sequence
from splitserve.common.scheduler.step import NO_SLOT, SPARE_LOGIT_ROWS, Chunk, LogitsRequest

_STATELESS = NO_SLOT, ()
MAX_FEATURE_BYTES = 128 << 20  # of images in a step, which goes to the other ranks as one message


@dataclass(slots=True)
class Step:
    chunks: dict[Sequence, Chunk] = field(default_factory=dict)
    logits_requests: list[LogitsRequest] = field(default_factory=list)  # of chunks with logit rows
    admitted: list[Sequence] = field(default_factory=list)
    parked: list[Sequence] = field(default_factory=list)  # by a pause or a suspension
    # Sequences that wait for a block, or that must land so that they can be preempted.
    held_back: list[Sequence] = field(default_factory=list)
    crowded_out: list[Sequence] = field(default_factory=list)  # not admitted, for lack of room
    tokens: int = 0
    prompt_tokens: int = 0  # of those, in chunks of several
    logit_rows: int = 0
    is_overlapped: bool = False  # the next step may be launched before this one has been read

    @property
    def computes_prompts(self) -> bool:
        return self.prompt_tokens > 0


class DraftSource(Protocol):
    """All that the scheduler knows of speculation."""

    max_drafts: int  # in one chunk

    def drafts(self, sequence: Sequence) -> list[int]:
        """Guesses at the tokens after those that it has, which are worth checking."""

    def prevents_overlap(self, step: Step) -> bool:
        """Whether the next step must wait until this one has been read."""


@dataclass(slots=True)
class Batcher:
    """For one step."""

    step: Step
    cache: CacheManager
    budget: int  # in tokens
    draft_source: DraftSource | None
    running: int
    others_wait: bool
    _spare_rows: int = SPARE_LOGIT_ROWS
    _spare_drafts: int = 0
    _feature_bytes: int = 0

    def fill(self, generating: list[Sequence], prompts: list[Sequence], quota: int) -> None:
        """Generating sequences come first, so that a long prompt cannot stall their streams.

        Prompts get `quota` tokens at most.
        """
        step = self.step
        if self.cache.keeps_runs_whole:
            prompts = self._add_whole_run(prompts, self.budget - len(generating))
        # Half is kept for prompts, which need logits too if they are scored.
        spare = min(self.budget - step.tokens - len(generating), SPARE_LOGIT_ROWS)
        self._spare_drafts = spare // 2 if prompts or self.others_wait else spare
        first = generating
        if len(generating) >= self.budget:
            priority = min(sequence.priority for sequence in prompts or generating)
            first = fairness.decodes_first(generating, self.budget, priority)
        self._add_tokens(first)
        if prompts:
            self.budget = min(self.budget, step.tokens + quota)
            self._add_prompts(prompts)
        if first is not generating:
            self._add_tokens([sequence for sequence in generating if sequence not in step.chunks])

    def _add_prompts(self, prompts: list[Sequence]) -> None:
        """A second tenant's would delay the first's, so they join only if they can all finish."""
        step, decoded = self.step, self.step.tokens
        for _, group in itertools.groupby(prompts, lambda prompt: prompt.tenant):
            own, room = list(group), self.budget - step.tokens
            if step.tokens > decoded and sum(len(s.tokens) - s.scheduled for s in own) > room:
                continue
            for _, equals in itertools.groupby(own, lambda prompt: prompt.priority):
                room = self.budget - step.tokens
                for sequence, reserved in fairness.share_budget(list(equals), room):
                    self._add_prompt(sequence, reserved)

    def _add_whole_run(self, prompts: list[Sequence], room: int) -> list[Sequence]:
        """One that cannot be cut goes first, or it might never find room. Returns the rest."""
        for prompt in prompts:
            if run := prompt.images.run_across(prompt.scheduled):
                needed = max(run.span.stop - prompt.scheduled, room * (len(prompts) == 1))
                self._add_prompt(prompt, reserved=self.budget - needed)
                return [other for other in prompts if other is not prompt]
        return prompts

    def _add_tokens(self, generating: list[Sequence]) -> None:
        """The loop that runs for every token that is generated, so it calls little."""
        step, slots, source = self.step, self.cache.slots, self.draft_source
        chunks, requests, rows = step.chunks, step.logits_requests, step.logit_rows
        for sequence in generating[: self.budget - step.tokens]:
            start, known = sequence.scheduled, len(sequence.tokens)
            token = sequence.tokens[start] if start < known else -1 - sequence.sample_row
            tokens = (token, *self._take_drafts(sequence, source)) if source else (token,)
            count = len(tokens)
            state, targets = (
                slots.schedule(sequence, start + count, count - 1) if slots else _STATELESS
            )
            tables, adapter = sequence.cache.tables, sequence.request.adapter_slot
            chunk = chunks[sequence] = Chunk(
                tokens, start, tables, count, state, targets, count - 1, adapter, sequence.shift
            )
            requests.append(LogitsRequest(chunk, known, sequence.sampling_state))
            rows += count
            sequence.scheduled, sequence.sample_row = start + count, rows - 1
        step.tokens += rows - step.logit_rows
        step.logit_rows = rows

    def _add_prompt(self, sequence: Sequence, reserved: int) -> None:
        """Or whatever of its reply a preempted sequence must compute again."""
        step, start, known = self.step, sequence.scheduled, len(sequence.tokens)
        stop = min(start + self.budget - step.tokens - reserved, known)
        first = max(start, len(sequence.output.scores))  # that is to be scored
        if sequence.is_scoring:
            stop = min(stop, first + self._spare_rows)
        if stop > start:
            stop = sequence.images.fit(Span(start, stop), MAX_FEATURE_BYTES - self._feature_bytes)
        if stop <= start or (stop := self.cache.fit_chunk(sequence, stop)) <= start:
            return
        scored = tuple(sequence.tokens[first + 1 : stop + 1]) if sequence.is_scoring else ()
        rows, slots = len(scored) + (stop == known), self.cache.slots
        states = slots.schedule(sequence, stop) if slots else _STATELESS
        tokens, tables = sequence.tokens[start:stop], sequence.cache.tables
        images = sequence.images.shift_at(start), sequence.images.take(Span(start, stop))
        adapter = sequence.request.adapter_slot
        chunk = Chunk(tokens, start, tables, rows, *states, 0, adapter, *images)
        step.chunks[sequence] = chunk
        if rows:
            state = sequence.sampling_state if stop == known and _draws_in_step(sequence) else None
            alternatives = sequence.request.prompt_logprobs or 0
            step.logits_requests.append(LogitsRequest(chunk, known, state, scored, alternatives))
        step.tokens += stop - start
        step.logit_rows += rows
        step.prompt_tokens += (stop - start) * (stop - start > 1)
        self._spare_rows -= len(scored)
        self._feature_bytes += sum(len(features) for _, features in chunk.images)
        sequence.scheduled, sequence.sample_row = stop, step.logit_rows - 1

    def _take_drafts(self, sequence: Sequence, source: DraftSource) -> list[int]:
        """It also gets the blocks for the drafts of the step after."""
        known, last = len(sequence.tokens), sequence.last_position
        drafts = source.drafts(sequence) if sequence.scheduled < known else []
        reach = min(sequence.scheduled + len(drafts) + 2 + source.max_drafts, last)
        if reach > sequence.cache.room:
            self.cache.grow(sequence, reach, spare=self.running - 1)
        most = min(self._spare_drafts, self._spare_rows, min(last, sequence.cache.room) - known)
        if slots := self.cache.slots:
            most = min(most, slots.most_drafts(self.others_wait))
        drafts = drafts[: max(0, most)]
        self._spare_drafts -= len(drafts)
        self._spare_rows -= len(drafts)
        return drafts


def _draws_in_step(sequence: Sequence) -> bool:
    """Several choices' first tokens come from one row, and a step has no room to repeat it."""
    if sequence.siblings and not sequence.generated:
        return False
    return (params := sequence.request.sampling) is not None and params.max_tokens > 0
