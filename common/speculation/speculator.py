"""Ends each step by drafting for the next one, on the replica's leader alone."""

import itertools
import time
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from splitserve.common.scheduler.batching import Step
from splitserve.common.scheduler.sequence import Sequence
from splitserve.common.scheduler.step import SPARE_LOGIT_ROWS, Chunk, ChunkOutput
from splitserve.common.speculation.acceptance import AcceptanceRates
from splitserve.common.speculation.depth import Candidate, DepthPolicy
from splitserve.common.speculation.proposer import Context, Proposer

# What is kept of the rates at each step: a sequence changes its ways sooner than the traffic does.
_KEPT_BY_SEQUENCE, _KEPT_BY_WORKER = 0.97, 0.998
# The spare rows add too little to a batch this large to pay for the search for drafts.
_FULL_BATCH = 2 * SPARE_LOGIT_ROWS


@dataclass(slots=True)
class _SequenceState:
    draft: list[int] = field(default_factory=list)
    position: int = 0  # of the draft's first token
    depth: int = 0  # how much of the draft is worth checking
    kind: int = 0  # of the draft, as `Estimate` has it
    rates: AcceptanceRates = field(default_factory=AcceptanceRates)
    last_sampled: int = 0  # a step that runs ahead is scheduled without it


@dataclass
class Speculator:
    """The scheduler's `DraftSource`. With the engine's call to `follow`, that is all of its use."""

    proposer: Proposer
    policy: DepthPolicy
    max_drafts: int
    is_adaptive: bool

    def __post_init__(self) -> None:
        self._rates = AcceptanceRates()
        self._states = WeakKeyDictionary[Sequence, _SequenceState]()
        self._idle_since = 0.0  # an overlapped step begins when the one before it ends

    def drafts(self, sequence: Sequence) -> list[int]:
        state = self._states.get(sequence)
        if state is None or state.position != len(sequence.tokens):
            return []
        return state.draft[: state.depth]

    def prevents_overlap(self, step: Step) -> bool:
        """A drafter uses the device once the step has been read, and drafts shape the next one."""
        if self.proposer.runners and not all(itertools.starmap(_is_decode, step.chunks.items())):
            return True
        return any(state and state.depth for state in map(self._states.get, step.chunks))

    def follow(self, step: Step, outputs: list[ChunkOutput], launched: float) -> None:
        """Takes a step that has just been computed, and when it was launched.

        If the step is overlapped, the next one may be running, so no drafter is. Any depth that
        this sets then makes the scheduler wait for its steps, until drafting no longer pays.
        """
        seconds = time.perf_counter() - max(launched, self._idle_since)
        prompts, generating = self._read(step, outputs)
        if prompts:
            self.proposer.prefill(prompts)
        elif step.chunks:
            self.policy.record_step(step.tokens, seconds)
        self._rates.decay(_KEPT_BY_WORKER)
        if self.is_adaptive and len(step.chunks) > _FULL_BATCH:
            generating = []
        generating = [pair for pair in generating if self._learn(*pair)]
        candidates = list(itertools.starmap(self._candidate, generating))
        if self.is_adaptive:
            depths = self.policy.choose(candidates, SPARE_LOGIT_ROWS)
        else:
            depths = [candidate.max_depth for candidate in candidates]
        contexts = [context for context, _ in generating]
        drafts = self.proposer.propose(contexts, [0 if step.is_overlapped else d for d in depths])
        for (context, state), depth, draft in zip(generating, depths, drafts, strict=True):
            state.draft = _before_stop(context.sequence, draft)
            state.position, state.depth = context.length, depth
        self._idle_since = time.perf_counter()

    def _read(
        self, step: Step, outputs: list[ChunkOutput]
    ) -> tuple[list[Context], list[tuple[Context, _SequenceState]]]:
        """The step's prompts, and the generating sequences whose logits were sound."""
        prompts, generating, results = [], [], zip(step.logits_requests, outputs, strict=True)
        for sequence, chunk in step.chunks.items():
            if (state := self._states.get(sequence)) is None:
                state = self._states[sequence] = _SequenceState()
            state.depth = 0
            if not (is_decode := _is_decode(sequence, chunk)):
                prompts.append(Context(sequence, chunk, chunk.stop))
            if not chunk.logit_rows:
                continue
            request, output = next(results)
            if not output.samples or None in output.samples:
                continue
            sampled = [state.last_sampled] if chunk.start == request.known else []
            sampled += [sample.token for sample in output.samples if sample]
            state.last_sampled = sampled[-1]
            if is_decode:
                generating.append((Context(sequence, chunk, request.known, sampled), state))
        return prompts, generating

    def _learn(self, context: Context, state: _SequenceState) -> bool:
        """Says whether the sequence goes on from the tokens that the step sampled."""
        state.rates.decay(_KEPT_BY_SEQUENCE)
        if state.position == context.chunk.start + 1:
            for rates in (state.rates, self._rates):
                rates.add(state.kind, state.draft, context.since(state.position))
        return _before_stop(context.sequence, context.sampled) == context.sampled

    def _candidate(self, context: Context, state: _SequenceState) -> Candidate:
        left = context.sequence.last_position - context.length
        room = context.sequence.cache.room - context.length
        estimate = self.proposer.estimate(context, max(0, min(self.max_drafts, left, room)))
        state.kind = kind = estimate.kind
        chance = state.rates.estimate(kind, self._rates.estimate(kind, self.proposer.prior))
        return Candidate(chance, estimate.max_depth, estimate.backlog, left)


def _is_decode(sequence: Sequence, chunk: Chunk) -> bool:
    """Not a prompt's chunk, nor that of a reply which is being computed again."""
    return chunk.start >= sequence.prompt_length and chunk.logit_rows == len(chunk.tokens)


def _before_stop(sequence: Sequence, tokens: list[int]) -> list[int]:
    assert sequence.request.sampling is not None
    stops = sequence.request.sampling.stop_token_ids
    return list(itertools.takewhile(lambda token: token not in stops, tokens))
