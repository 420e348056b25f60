"""The logits whose softmax is the distribution that a token was drawn from."""

import math

import torch
from torch import Tensor

from splitserve.kernels.ops import Draws


def sampled_logits(processed: Tensor, draws: Draws, tokens: Tensor, truncates: bool) -> Tensor:
    """After the temperature, and if any row `truncates`, after top-k and top-p as `Draws` has them.

    A greedy row keeps its `processed` logits, as in vLLM.
    """
    is_greedy = (draws.temperature == 0)[:, None]
    peak = processed.amax(dim=1, keepdim=True)
    scaled = (processed - peak) / draws.temperature[:, None].masked_fill(is_greedy, 1)
    if not truncates:
        return scaled
    ranked, last = scaled.sort(dim=1, descending=True).values, scaled.shape[1] - 1
    kth = ranked.gather(1, (draws.top_k[:, None].long() - 1).remainder(2**31).clamp(max=last))
    # Integers add up alike in any order, so the batch cannot move the floor.
    mass = (ranked.exp() * 2.0**40).long().masked_fill(ranked < kth, 0).cumsum(dim=1)
    short = mass < (draws.top_p[:, None].double() * mass[:, -1:]).long()
    floor = ranked.gather(1, short.sum(dim=1, keepdim=True).clamp(max=last))
    floor = floor.masked_fill(draws.top_p[:, None] == 1, -math.inf).maximum(kth)
    # The kernel rounds in its own way, and may have drawn a token just under this floor.
    floor = torch.minimum(floor, scaled.gather(1, tokens))
    return scaled.masked_fill((scaled < floor) & ~is_greedy, -math.inf)
