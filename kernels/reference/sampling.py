"""From logits to tokens."""

import numpy as np
import torch
from torch import Tensor

from splitserve.kernels.ops import Draws


class SamplingOps:
    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        tokens = [_draw(logits[row], draws, row) for row in range(len(logits))]
        return torch.tensor(tokens, dtype=torch.int32, device=logits.device)

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        return logits.logsumexp(dim=-1)


def _draw(logits: Tensor, draws: Draws, row: int) -> int:
    peak = logits.max()
    if not peak.isfinite():
        return -1
    if draws.temperature[row] == 0:
        return int(logits.argmax())
    weights = ((logits - peak) / draws.temperature[row]).exp().double()
    ranked = weights.sort(descending=True).values
    if 0 < draws.top_k[row] < len(ranked):
        ranked = ranked[ranked >= ranked[draws.top_k[row] - 1]]
    if draws.top_p[row] < 1:
        mass = ranked.cumsum(0)
        ranked = ranked[: int(torch.searchsorted(mass, draws.top_p[row] * mass[-1])) + 1]
    weights[weights < ranked[-1]] = 0
    variates = _exponential_variates(int(draws.keys[row]), len(weights)).to(weights.device)
    return int((weights / variates).argmax())


def _exponential_variates(key: int, count: int) -> Tensor:
    """From the first `count` outputs of SplitMix64, seeded with `key`."""
    z = np.arange(1, count + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15 + key % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    uniform = (((z ^ z >> 31) >> 12) + 0.5) * 2.0**-52
    return torch.from_numpy(-np.log1p(-uniform))
