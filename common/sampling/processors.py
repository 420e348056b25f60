"""Applies penalties, biases, bans, grammars and min_p to logits, with no wait for the device.

Every operation is elementwise or a maximum, so a row's result does not depend on the batch.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from splitserve.common.device.device import Device
from splitserve.common.sampling.state import Adjustment, Draw, Tokens

_LOWEST = torch.finfo(torch.float32).min


def process_logits(device: Device, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """[rows, vocab]. It leaves `logits` as they are, for logprobs."""
    penalties = {row: d.penalties for row, d in enumerate(draws) if d.penalties}
    biases = {row: d.biases for row, d in enumerate(draws) if d.biases}
    masks = {row: d.mask for row, d in enumerate(draws) if d.mask is not None}
    allowed = {row: d.allowed for row, d in enumerate(draws) if d.allowed is not None}
    bans = {row: d.banned for row, d in enumerate(draws) if d.banned is not None}
    margins = {
        row: max(_LOWEST, d.params.temperature * math.log(d.params.min_p))
        for row, d in enumerate(draws)
        if d.params.min_p and d.params.temperature
    }
    if not (penalties or biases or masks or allowed or bans or margins):
        return logits

    logits = logits.clone(memory_format=torch.contiguous_format)
    for adjustments in (penalties, biases):
        if adjustments:
            _apply(device, logits, adjustments)
    flat = logits.view(-1)
    if allowed:
        kept = flat.index_select(0, at := _places(device, logits, allowed))
        logits.index_fill_(0, device.upload(np.array(list(allowed), np.int64)), -math.inf)
        flat.index_copy_(0, at, kept)
    if bans:
        flat.index_fill_(0, _places(device, logits, bans), -math.inf)
    if masks:
        rows = device.upload(np.array(list(masks), np.int64))
        banned = device.upload(~np.stack(list(masks.values())))
        logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(banned, -math.inf))
    if margins:
        rows = device.upload(np.array(list(margins), np.int64))
        below_best = device.upload(np.array(list(margins.values()), np.float32))[:, None]
        chosen = logits.index_select(0, rows)
        unlikely = chosen < chosen.amax(1, keepdim=True) + below_best
        logits.index_copy_(0, rows, chosen.masked_fill_(unlikely, -math.inf))
    return logits


def _places(device: Device, logits: Tensor, tokens: dict[int, Tokens]) -> Tensor:
    """Of each row's tokens, in the flattened logits."""
    return device.upload(np.concatenate([row * logits.shape[1] + t for row, t in tokens.items()]))


def _apply(device: Device, logits: Tensor, adjustments: dict[int, Adjustment]) -> None:
    at = _places(device, logits, {row: a.tokens for row, a in adjustments.items()})
    factors = np.concatenate([np.full_like(a.offsets, a.factor) for a in adjustments.values()])
    offsets = np.concatenate([adjustment.offsets for adjustment in adjustments.values()])
    factor, offset = device.upload(np.stack([factors, offsets]))
    flat = logits.view(-1)
    old = flat.index_select(0, at)
    flat.index_copy_(0, at, torch.where(old > 0, old / factor, old * factor) + offset)
