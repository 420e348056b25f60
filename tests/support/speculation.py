"""Targets, their proposers, and requests on which those are sometimes right."""

from functools import cache

import torch

from splitserve.common.sampling.params import SamplingParams
from splitserve.common.scheduler.step import Chunk
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.eagle import make_head, save_head
from tests.support.engines import random_prompt, sequence_of
from tests.support.mtp import WithMtp

FEW_TOKENS = {5: 100, 7: 100, 9: 100}
WAYS = [
    {"temperature": 0},
    {"temperature": 2.0},
    {"temperature": 3.0, "frequency_penalty": 0.4, "repetition_penalty": 1.01, "top_k": 2},
    {"temperature": 4.0, "stop_token_ids": frozenset([9]), "min_tokens": 11},
]
REQUESTS = [
    (
        random_prompt(n, 1 + 7 * n),
        SamplingParams(23 + n, seed=n, logprobs=2, logit_bias=FEW_TOKENS, **WAYS[n % 4]),
    )
    for n in range(12)
]


class Models:
    """Saves each once."""

    def __init__(self, folder):
        self._folder = folder
        self.target, self.flag = cache(self._target), cache(self._flag)
        self.with_mtp = cache(lambda family: WithMtp(folder / f"{family}+mtp", family))

    def _target(self, family):
        """FAMILY+mtp has multi-token-prediction layers."""
        if family.endswith("+mtp"):
            return self.with_mtp(family.removesuffix("+mtp")).folder
        window = {"sliding_window": 11} if family == "mistral" else {}
        return save_tiny_checkpoint(self._folder / family, family, **window)

    def _flag(self, kind, family="llama"):
        if kind in ("ngram", "mtp"):
            return kind
        folder = self._folder / f"{kind}-{family}"
        if kind == "draft":
            save_tiny_checkpoint(folder, "qwen3", seed=5, hidden_size=48, head_dim=8)
        else:
            head, _ = make_head(self.target(family), eagle_aux_hidden_state_layer_ids=[2, 0, 3])
            save_head(head, folder)
        return f"{kind}:{folder}"


def head_logits(engine, text, steps):
    """The target computes all but the last tokens, which its draft head is then fed one by one.

    It also returns how many tokens were cached.
    """
    sequence = sequence_of(text[:-steps], SamplingParams(max_tokens=9))
    engine.add(sequence)
    while not sequence.generated:
        engine.step()
    rows = [
        engine.speculator.proposer.logits([Chunk([text[at]], at, sequence.cache.tables, 1)]).clone()
        for at in range(len(text) - steps, len(text))
    ]
    engine.scheduler.release(sequence)
    return torch.cat(rows), sequence.counters.cached_tokens


def assert_some_right_and_some_wrong(counts):
    """Takes pairs of the drafted and the accepted tokens by position."""
    drafted, accepted = (sum(map(sum, side)) for side in zip(*counts, strict=True))
    assert 0 < accepted < drafted
    assert any(len(kept) > 1 and kept[1] for _, kept in counts), "never two in a row"
