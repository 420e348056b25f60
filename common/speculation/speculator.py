"""Ends each step by drafting for the next one, on the replica's leader alone."""

import itertools

from splitserve.common.engine.step import SPARE_LOGIT_ROWS, Chunk, Outcome
from splitserve.common.speculation.acceptance import Odds
from splitserve.common.speculation.depth import DepthPolicy, Prospect
from splitserve.common.speculation.proposer import Proposer
from splitserve.common.speculation.state import DraftJob

# What is kept of the odds at each step: a sequence changes its ways sooner than the traffic does.
_KEPT_BY_SEQUENCE, _KEPT_BY_WORKER = 0.97, 0.998


class Speculator:
    def __init__(self, proposer: Proposer, policy: DepthPolicy, most: int, adapts: bool) -> None:
        self.proposer = proposer
        self._policy = policy
        self._most = most
        self._adapts = adapts
        self._odds = Odds()

    def follow(
        self, chunks: list[Chunk], jobs: list[DraftJob], outcomes: list[Outcome], seconds: float
    ) -> None:
        """Takes a step that has just been computed, and how long that took."""
        if prompts := [job for job in jobs if job.picker is None]:
            self.proposer.read(prompts)
        elif chunks:
            self._policy.note_step(sum(len(chunk.tokens) for chunk in chunks), seconds)
        self._odds.fade(_KEPT_BY_WORKER)
        generating = [job for job in jobs if job.picker and self._learn(job, outcomes[job.ask])]
        prospects = list(map(self._prospect, generating))
        if self._adapts:
            depths = self._policy.choose(prospects, SPARE_LOGIT_ROWS)
        else:
            depths = [prospect.most for prospect in prospects]
        guesses = self.proposer.guess(generating, depths)
        for job, depth, guess in zip(generating, depths, guesses, strict=True):
            state = job.state
            state.guess, state.guessed_at, state.depth = _before_stop(job, guess), job.length, depth

    def _learn(self, job: DraftJob, outcome: Outcome) -> bool:
        """Says whether the sequence goes on from the tokens that the step drew."""
        if not outcome.samples or None in outcome.samples:
            return False
        state, job.fresh = job.state, [sample.token for sample in outcome.samples if sample]
        state.odds.fade(_KEPT_BY_SEQUENCE)
        if state.guessed_at == job.known:
            for odds in (state.odds, self._odds):
                odds.add(state.kind, state.guess, job.fresh)
        return _before_stop(job, job.fresh) == job.fresh

    def _prospect(self, job: DraftJob) -> Prospect:
        offer = self.proposer.offer(job, max(0, min(self._most, job.room - job.length)))
        job.state.kind, usual = offer.kind, self._odds.chance(offer.kind, self.proposer.prior)
        chance = job.state.odds.chance(offer.kind, usual)
        return Prospect(chance, offer.most, offer.backlog, job.end - job.length)


def _before_stop(job: DraftJob, tokens: list[int]) -> list[int]:
    assert job.picker is not None
    stops = job.picker.params.stop_token_ids
    return list(itertools.takewhile(lambda token: token not in stops, tokens))
