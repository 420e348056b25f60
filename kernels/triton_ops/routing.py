"""Picks each row's experts, in one warp."""

import torch
import triton.language as tl
from torch import Tensor

from splitserve.kernels.ops import Routing
from splitserve.kernels.triton_ops.language import (
    INFINITY,
    Rows,
    device_function,
    is_finite,
    kernel,
    load_wide,
    nan_unless,
    power_of_two,
    rows_of,
    softplus,
)
from splitserve.kernels.triton_ops.launcher import Launcher


class RoutingOps(Launcher):
    def route(
        self,
        logits: Tensor,
        routing: Routing,
        slots: Tensor | None = None,
        tokens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        rows, experts = logits.shape
        routing.check(experts)
        ids = self.empty(rows, routing.top_k, torch.int32)
        weights = self.empty(rows, routing.top_k, torch.float32)
        self._launch(
            pick_experts,
            (rows,),
            ids=ids,
            weights=weights,
            logits=rows_of(logits),
            bias=routing.bias,
            expert_scales=routing.expert_scales,
            slots=slots,
            table=routing.table,
            tokens=None if routing.table is None else tokens,
            scale=float(routing.scale),
            top_k=routing.top_k,
            scoring=routing.scoring,
            normalize=routing.normalize,
            groups=routing.groups,
            top_groups=routing.top_groups,
            members=experts // routing.groups,
            padded_groups=power_of_two(routing.groups),
            padded_members=power_of_two(experts // routing.groups),
            warps=1,
        )
        return ids, weights


@device_function
def _best(merits: tl.tensor, allowed: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """Marks the best `count` of a vector. A tie goes to the lower index."""
    index, left = tl.arange(0, merits.shape[0]), allowed
    for _ in range(count):
        peak = tl.max(tl.where(left, merits, -INFINITY))
        left &= index != tl.min(tl.where(left & ~(merits < peak), index, merits.shape[0]))
    return allowed & ~left


@device_function
def _sum_of_best_two(merits: tl.tensor) -> tl.tensor:
    best, place = tl.max(merits, axis=1, return_indices=True)
    others = tl.arange(0, merits.shape[1])[None, :] != place[:, None]
    return best + tl.max(tl.where(others, merits, -INFINITY), axis=1)


@kernel("slots", "tokens")
def pick_experts(
    ids: tl.tensor,
    weights: tl.tensor,
    logits: Rows,
    bias: tl.tensor,
    expert_scales: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    top_k: tl.constexpr,
    scoring: tl.constexpr,
    normalize: tl.constexpr,
    groups: tl.constexpr,
    top_groups: tl.constexpr,
    members: tl.constexpr,
    padded_groups: tl.constexpr,
    padded_members: tl.constexpr,
) -> None:
    size: tl.constexpr = padded_groups * padded_members
    row, index = tl.program_id(0).to(tl.int64), tl.arange(0, size)
    group, member = index // padded_members, index % padded_members
    expert, exists = group * members + member, (group < groups) & (member < members)
    values = load_wide(logits.data + row * logits.stride + expert, exists)
    sound = tl.min(is_finite(values).to(tl.int32)) > 0
    merits = tl.where(exists, tl.where(sound, values, 0.0), -INFINITY)
    if scoring == "softmax":
        scores = tl.exp(merits - tl.max(merits))
        scores /= tl.sum(scores)
    elif scoring == "sigmoid":
        scores = 1 / (1 + tl.exp(-merits))
    else:
        scores = tl.sqrt(softplus(merits))
    if bias is not None:
        merits = tl.where(exists, scores + load_wide(bias + expert, exists), -INFINITY)

    allowed = exists
    if table is not None:
        allowed = tl.zeros([size], tl.int1)
        for choice in tl.static_range(top_k):
            allowed |= exists & (expert == tl.load(table + tl.load(tokens + row) * top_k + choice))
    if top_groups < groups:
        grouped = tl.reshape(merits, [padded_groups, padded_members])
        real = tl.arange(0, padded_groups) < groups
        if bias is not None and members > 1:
            group_merits = _sum_of_best_two(grouped)
        else:
            group_merits = tl.max(grouped, axis=1)
        best = _best(group_merits, real, top_groups)
        allowed &= tl.reshape(tl.broadcast_to(best[:, None], grouped.shape), [size])
    chosen = tl.where(sound, _best(merits, allowed, top_k), exists & (expert < top_k))
    if normalize:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    if expert_scales is not None:
        scores *= load_wide(expert_scales + expert, exists)
    scores = nan_unless(sound, scores * scale)
    if slots is not None:
        padding = tl.load(slots + row) < 0
        expert, scores = tl.where(padding, -1, expert), tl.where(padding, 0.0, scores)
    place = row * top_k + tl.cumsum(chosen.to(tl.int32), 0) - 1
    tl.store(ids + place, expert, chosen)
    tl.store(weights + place, scores, chosen)
