"""Drafts with a smaller model: a draft model, an EAGLE head, or the target's MTP layers.

Its pages are deferred pages of the target's blocks, and what lies at a position depends on no later
token. So they are cached, forked, swapped out and handed over with the target's. They may lag
behind: while drafting does not pay, the drafter does not run at all.
"""

import math
import time
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from splitserve.common.base.spans import Span
from splitserve.common.runner.runner import Runner
from splitserve.common.sampling.sampler import sample_tokens
from splitserve.common.scheduler.cache_manager import CacheManager
from splitserve.common.scheduler.sequence import Sequence
from splitserve.common.scheduler.step import Chunk
from splitserve.common.speculation.depth import DepthPolicy
from splitserve.common.speculation.proposer import Context, Estimate
from splitserve.kernels.ops import Ops

_PREFILL_PASSES = 3  # after one step. It bounds the pause in every stream
_SHORT_BACKLOG = 16  # tokens that are prefilled in the pass that gives the first draft


@dataclass
class Drafter:
    ops: Ops
    runner: Runner
    cache: CacheManager
    policy: DepthPolicy
    ids: Tensor | None  # the target's id for each of the drafter's logits, unless they are the same
    vocab_size: int  # the target's

    prior = 0.7

    def __post_init__(self) -> None:
        self.runners = [self.runner]
        # How many positions it has computed, and in which block table.
        self._progress = WeakKeyDictionary[Sequence, tuple[int, list[int]]]()

    def prefill(self, prompts: list[Context]) -> None:
        self._prefill([(context, context.length) for context in prompts])

    def estimate(self, context: Context, max_depth: int) -> Estimate:
        backlog = context.length - self._start(context)
        return Estimate(max_depth, backlog=backlog * (backlog > _SHORT_BACKLOG))

    def propose(self, contexts: list[Context], depths: list[int]) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in contexts]
        wanted = {n: contexts[n] for n, depth in enumerate(depths) if depth}
        self._prefill([(c, c.length - 1) for c in wanted.values() if self.estimate(c, 0).backlog])

        chunks, room = {}, self.runner.config.max_rows
        for n, context in wanted.items():
            start = self._start(context)
            if context.length - start <= min(room, _SHORT_BACKLOG + depths[n]):
                chunks[n] = Chunk(context.since(start), start, context.chunk.tables, logit_rows=1)
                room -= context.length - start
        caught_up = [contexts[n] for n in chunks]
        while chunks:
            tokens = self._sample([(contexts[n], drafts[n]) for n in chunks], list(chunks.values()))
            for (n, chunk), token in zip(list(chunks.items()), tokens, strict=True):
                if token >= 0:  # or its logits are broken
                    drafts[n].append(token)
                    chunks[n] = Chunk([token], chunk.stop, chunk.tables, logit_rows=1)
                if token < 0 or len(drafts[n]) == depths[n]:
                    del chunks[n]
        for context in caught_up:
            self._advance(context, context.length)
        return drafts

    def logits(self, chunks: list[Chunk]) -> Tensor:
        """[chunks, the target's vocabulary]"""
        logits = self.runner.forward(chunks)[: len(chunks)]
        if self.ids is None:
            return logits
        whole = torch.full((len(chunks), self.vocab_size), -math.inf, device=logits.device)
        return whole.index_copy_(1, self.ids, logits)

    def _sample(self, drafts: list[tuple[Context, list[int]]], chunks: list[Chunk]) -> list[int]:
        """As the target will, with the same random numbers."""
        started, device = time.perf_counter(), self.runner.device
        logits = self.logits(chunks)
        draws = [
            state.draw(context.known, context.sampled + draft)
            for context, draft in drafts
            if (state := context.sequence.sampling_state)
        ]
        tokens = device.download(sample_tokens(self.ops, device, logits, draws))
        device.fence()()
        self.policy.record_pass(len(chunks), time.perf_counter() - started)
        return tokens.tolist()

    def _prefill(self, stops: list[tuple[Context, int]]) -> None:
        for _ in range(_PREFILL_PASSES):
            started, chunks, rows = time.perf_counter(), [], 0
            for context, stop in stops:
                start = self._start(context)
                if (count := min(stop - start, self.runner.config.max_rows - rows)) > 0:
                    tokens = context.since(start)[:count]
                    chunks.append((context, Chunk(tokens, start, context.chunk.tables, 0)))
                    rows += count
            if not chunks:
                return
            self.runner.forward([chunk for _, chunk in chunks])
            self.runner.device.fence()()
            self.policy.record_prefill(rows, time.perf_counter() - started)
            for context, chunk in chunks:
                self._advance(context, chunk.stop)

    def _start(self, context: Context) -> int:
        """The first position that it has yet to compute."""
        computed, blocks = self._progress.get(context.sequence, (0, None))
        if blocks is not context.chunk.tables[0]:  # each admission makes a new table
            computed = self.cache.watermark(blocks := context.chunk.tables[0])
            self._progress[context.sequence] = computed, blocks
        return max(computed, int(self.runner.config.looks_back))

    def _advance(self, context: Context, stop: int) -> None:
        before, blocks = self._progress[context.sequence]
        self._progress[context.sequence] = stop, blocks
        # No key covers the token just sampled, so whoever finds the block may have another there.
        keyed = min(stop, context.length - bool(context.sampled))
        self.cache.raise_watermark(blocks, Span(max(0, before - 1), keyed))
