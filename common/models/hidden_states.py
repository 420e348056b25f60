"""The pages in which a target leaves its hidden states for a draft head.

A head predicts the token after x[p] from x[p] and the state at p - 1. It keeps its own entry at
position p, so that depends on no token after its block. Where the target has not been yet, the
head's own output stands in for the target's.
"""

import torch
from torch import Tensor

from splitserve.common.models.stream import PoolView
from splitserve.common.spec.model import HIDDEN_STATES
from splitserve.kernels.ops import Batch, Ops, Pages


class HiddenStates:
    def __init__(self, ops: Ops, width: int, max_rows: int) -> None:
        self._ops = ops
        self._width = width
        self._rows = torch.arange(max_rows, dtype=torch.int32, device=ops.device)

    def write(self, states: Tensor, pools: dict[str, PoolView], slots: Tensor) -> None:
        [pages] = pools[HIDDEN_STATES].layers
        self._ops.copy_tokens(_as_pages(states, pages), self._rows[: len(states)], pages, slots)

    def read_previous(self, pools: dict[str, PoolView], batch: Batch) -> Tensor:
        """[rows, width] in float32: for each row, the state at the position before its own."""
        [pages], slots = pools[HIDDEN_STATES].layers, batch.previous_slots
        assert slots is not None
        states = self._ops.empty(len(slots), self._width, torch.float32)
        self._ops.copy_tokens(pages, slots, _as_pages(states, pages), self._rows[: len(slots)])
        return states


def _as_pages(rows: Tensor, like: Pages) -> Pages:
    """With a block for each row."""
    return Pages(torch.unflatten(rows, 1, (like.data.shape[1], 1, 1, like.data.shape[4])))
