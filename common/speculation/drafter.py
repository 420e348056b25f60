"""Guesses with a smaller model: a draft model or an EAGLE head.

Its pages share the target's blocks, and what lies at a position depends on no later token. So they
are cached, forked, swapped out and handed over with the target's. They may lag behind: while
drafting does not pay, the drafter does not run at all.
"""

import math
import time

import torch
from torch import Tensor

from splitserve.common.runner.runner import Runner
from splitserve.common.sampling.sampler import draw_tokens
from splitserve.common.scheduler.speculation import DraftJob
from splitserve.common.scheduler.step import Chunk
from splitserve.common.speculation.depth import DepthPolicy
from splitserve.common.speculation.proposer import Offer
from splitserve.kernels.ops import Ops

_READING_PASSES = 3  # after one step. It bounds the pause in every stream
_SHORT_BACKLOG = 16  # tokens that are read in the pass that gives the first draft


class Drafter:
    prior = 0.7

    def __init__(
        self, ops: Ops, runner: Runner, policy: DepthPolicy, ids: Tensor | None, vocab_size: int
    ) -> None:
        """`ids` has the target's id for each of the drafter's logits, unless they are the same."""
        self.runner = runner
        self._ops = ops
        self._policy = policy
        self._ids = ids
        self._vocab_size = vocab_size
        self._first = int(runner.config.looks_back)

    def read(self, jobs: list[DraftJob]) -> None:
        self._read_up_to([(job, job.length) for job in jobs])

    def offer(self, job: DraftJob, most: int) -> Offer:
        backlog = job.length - self._start(job)
        return Offer(most, backlog=backlog * (backlog > _SHORT_BACKLOG))

    def guess(self, jobs: list[DraftJob], depths: list[int]) -> list[list[int]]:
        guesses: list[list[int]] = [[] for _ in jobs]
        wanted = [n for n, depth in enumerate(depths) if depth]
        behind = (jobs[n] for n in wanted if self.offer(jobs[n], 0).backlog)
        self._read_up_to([(job, job.length - 1) for job in behind])

        chunks, room = {}, self.runner.config.max_rows
        for n in wanted:
            job, start = jobs[n], self._start(jobs[n])
            if job.length - start <= min(room, _SHORT_BACKLOG + depths[n]):
                chunks[n] = Chunk(job.since(start), start, job.blocks, logit_rows=1)
                room -= job.length - start
                job.state.cached = job.length
        while chunks:
            tokens = self._pass([(jobs[n], guesses[n]) for n in chunks], list(chunks.values()))
            for (n, chunk), token in zip(list(chunks.items()), tokens, strict=True):
                if token >= 0:  # or its logits are broken
                    guesses[n].append(token)
                    chunks[n] = Chunk([token], chunk.stop, chunk.blocks, logit_rows=1)
                if token < 0 or len(guesses[n]) == depths[n]:
                    del chunks[n]
        return guesses

    def logits(self, chunks: list[Chunk]) -> Tensor:
        """[chunks, the target's vocabulary]"""
        logits = self.runner.forward(chunks)[: len(chunks)]
        if self._ids is None:
            return logits
        whole = torch.full((len(chunks), self._vocab_size), -math.inf, device=logits.device)
        return whole.index_copy_(1, self._ids, logits)

    def _pass(self, guesses: list[tuple[DraftJob, list[int]]], chunks: list[Chunk]) -> list[int]:
        """Draws as the target will, with the same random numbers."""
        started, device = time.perf_counter(), self.runner.device
        logits = self.logits(chunks)
        draws = [j.picker.draw(j.known, j.fresh + guess) for j, guess in guesses if j.picker]
        tokens = device.download(draw_tokens(self._ops, device, logits, draws))
        device.fence()()
        self._policy.note_pass(len(chunks), time.perf_counter() - started)
        return tokens.tolist()

    def _read_up_to(self, stops: list[tuple[DraftJob, int]]) -> None:
        for _ in range(_READING_PASSES):
            started, chunks, rows = time.perf_counter(), [], 0
            for job, stop in stops:
                start = self._start(job)
                if (count := min(stop - start, self.runner.config.max_rows - rows)) > 0:
                    chunks.append(Chunk(job.since(start)[:count], start, job.blocks, logit_rows=0))
                    job.state.cached, rows = start + count, rows + count
            if not chunks:
                return
            self.runner.forward(chunks)
            self.runner.device.fence()()
            self._policy.note_reading(rows, time.perf_counter() - started)

    def _start(self, job: DraftJob) -> int:
        return max(job.state.cached, self._first)
