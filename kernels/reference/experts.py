"""The parts of a mixture of experts."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.ops import PackedStack, Plans, Routing
from splitserve.kernels.reference.dense import matrices_of

_SCORINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(dim=1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: functional.softplus(logits).sqrt(),
}


class ExpertOps:
    def route(
        self,
        logits: Tensor,
        routing: Routing,
        slots: Tensor | None = None,
        tokens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        scores = _SCORINGS[routing.scoring](logits)
        merits, counted = (logits, 1) if routing.bias is None else (scores + routing.bias, 2)
        grouped = torch.unflatten(merits, 1, (routing.groups, -1))
        group_merits = grouped.sort(dim=2, descending=True).values[..., :counted].sum(dim=2)
        closed = torch.ones_like(group_merits, dtype=torch.bool)
        closed.scatter_(1, _best(group_merits, routing.top_groups), False)
        ids = _best(grouped.masked_fill(closed[..., None], -torch.inf).flatten(1), routing.top_k)
        if routing.table is not None:
            ids = routing.table[tokens].long().sort(dim=1).values
        weights = scores.gather(1, ids)
        if routing.normalize:
            weights /= weights.sum(dim=1, keepdim=True) + 1e-20
        if routing.expert_scales is not None:
            weights *= routing.expert_scales[ids]
        broken = ~logits.isfinite().all(dim=1)
        ids[broken], weights[broken] = torch.arange(routing.top_k, device=ids.device), torch.nan
        if slots is not None:
            ids[slots < 0], weights[slots < 0] = -1, 0
        return ids.int(), weights * routing.scale

    def expert_linear(
        self, x: Tensor, stack: PackedStack, ids: Tensor, first: int = 0, plans: Plans | None = None
    ) -> Tensor:
        if len(x) != ids.numel():
            x = x.repeat_interleave(ids.shape[1], dim=0)
        held, out = ids.flatten() - first, x.new_zeros(len(x), stack.outputs)
        for index in set(held.tolist()) & set(range(stack.count)):
            pairs, weight = held == index, matrices_of(stack, index)
            out[pairs] = functional.linear(x[pairs].to(weight.dtype), weight).float()
            if stack.bias is not None:
                out[pairs] += stack.bias[index]
        return out

    def combine(self, outputs: Tensor, weights: Tensor, shared: Tensor | None = None) -> Tensor:
        rows, top_k = weights.shape
        out = outputs.new_zeros(rows, outputs.shape[1])
        for choice in range(top_k):
            out += outputs[choice::top_k] * weights[:, choice, None]
        return out if shared is None else out + shared


def _best(merits: Tensor, count: int) -> Tensor:
    """Each row's best columns, ascending."""
    return merits.argsort(dim=1, descending=True, stable=True)[:, :count].sort(dim=1).values
