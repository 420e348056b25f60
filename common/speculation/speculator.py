"""Ends each step by drafting for the next one, on the replica's leader alone."""

import itertools
import time

from splitserve.common.scheduler.batching import Step
from splitserve.common.scheduler.draft_odds import Odds
from splitserve.common.scheduler.speculation import DraftJob
from splitserve.common.scheduler.step import SPARE_LOGIT_ROWS, Outcome
from splitserve.common.speculation.depth import DepthPolicy, Prospect
from splitserve.common.speculation.proposer import Proposer

# What is kept of the odds at each step: a sequence changes its ways sooner than the traffic does.
_KEPT_BY_SEQUENCE, _KEPT_BY_WORKER = 0.97, 0.998
# The spare rows add too little to a batch this large to pay for the search for drafts.
_FULL_BATCH = 2 * SPARE_LOGIT_ROWS


class Speculator:
    def __init__(self, proposer: Proposer, policy: DepthPolicy, most: int, adapts: bool) -> None:
        self.proposer = proposer
        self._policy = policy
        self._most = most
        self._adapts = adapts
        self._odds = Odds()
        self._idle_since = 0.0  # an overlapped step begins when the one before it ends

    def follow(self, step: Step, outcomes: list[Outcome], launched: float) -> None:
        """Takes a step that has just been computed, and when it was launched.

        If the step is overlapped, the next one may be running, so no drafter is. Any depth that
        this sets then makes the scheduler wait for its steps, until drafting no longer pays.
        """
        seconds = time.perf_counter() - max(launched, self._idle_since)
        if prompts := [job for job in step.draft_jobs if job.picker is None]:
            self.proposer.read(prompts)
        elif step.chunks:
            self._policy.note_step(step.tokens, seconds)
        self._odds.fade(_KEPT_BY_WORKER)
        is_full = self._adapts and len(step.draft_jobs) > _FULL_BATCH
        generating = []
        for job in step.draft_jobs:
            job.state.depth = 0
            if _take_samples(job, outcomes) and not is_full and self._learn(job):
                generating.append(job)
        prospects = list(map(self._prospect, generating))
        if self._adapts:
            depths = self._policy.choose(prospects, SPARE_LOGIT_ROWS)
        else:
            depths = [prospect.most for prospect in prospects]
        guesses = self.proposer.guess(generating, [0 if step.is_overlapped else d for d in depths])
        for job, depth, guess in zip(generating, depths, guesses, strict=True):
            state = job.state
            state.guess, state.guessed_at, state.depth = _before_stop(job, guess), job.length, depth
        self._idle_since = time.perf_counter()

    def _learn(self, job: DraftJob) -> bool:
        """Says whether the sequence goes on from the tokens that the step drew."""
        state = job.state
        state.odds.fade(_KEPT_BY_SEQUENCE)
        if state.guessed_at == job.known + job.runs_ahead:
            for odds in (state.odds, self._odds):
                odds.add(state.kind, state.guess, job.fresh[job.runs_ahead :])
        return _before_stop(job, job.fresh) == job.fresh

    def _prospect(self, job: DraftJob) -> Prospect:
        offer = self.proposer.offer(job, max(0, min(self._most, job.room - job.length)))
        job.state.kind, usual = offer.kind, self._odds.chance(offer.kind, self.proposer.prior)
        chance = job.state.odds.chance(offer.kind, usual)
        return Prospect(chance, offer.most, offer.backlog, job.end - job.length)


def _take_samples(job: DraftJob, outcomes: list[Outcome]) -> bool:
    """Says whether it is generating, and its logits are sound."""
    samples = [] if job.ask is None else outcomes[job.ask].samples
    if not samples or None in samples:
        return False
    fresh = [job.state.drawn] * job.runs_ahead + [sample.token for sample in samples if sample]
    job.state.drawn = fresh[-1]
    if job.picker:
        job.fresh = fresh
    return bool(job.fresh)


def _before_stop(job: DraftJob, tokens: list[int]) -> list[int]:
    assert job.picker is not None
    stops = job.picker.params.stop_token_ids
    return list(itertools.takewhile(lambda token: token not in stops, tokens))
