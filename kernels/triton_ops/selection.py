"""Picks the sequences whose keys are worth taking out of their pages, and packs them end to end.

The room for them is fixed by the step's shape, and the choice is made on the device, so a CUDA
graph can hold it. A sequence that does not fit stays with the others.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.triton_ops.paged_attention import AttentionCall, Subset

_ROOM_BYTES, _ROOM_TOKENS, _LEAST_ROOM_PER_ROW = 512 << 20, 128 << 10, 4


@dataclass(frozen=True, slots=True)
class Selection:
    taken: Tensor  # [sequences] bool
    key_starts: Tensor  # [sequences + 1] int32; one that is not taken has no keys
    slots: Tensor  # [room] int32, where each packed key is cached; -1 past the last
    others: Subset


def select(
    call: AttentionCall, token_bytes: int, most: int, worthwhile: Callable[[Tensor, Tensor], Tensor]
) -> Selection:
    """Takes the first `most` that fit and are `worthwhile(rows, keys)`."""
    subset, shape, batch = call.subset, call.shape, call.subset.batch
    affordable = min(_ROOM_BYTES // token_bytes, _ROOM_TOKENS)
    room = max(affordable, _LEAST_ROOM_PER_ROW * len(batch.positions))
    room = min(room, len(batch.block_table) * shape.block_size)

    members = torch.ones_like(batch.table_starts) if subset.members is None else subset.members
    rows = (batch.row_starts.diff() * members).long()
    first_rows = batch.row_starts[:-1].clamp(max=len(batch.positions) - 1)
    first = batch.positions.index_select(0, first_rows).long()
    oldest = (first - shape.window + 1).clamp(min=0) if shape.window else first * 0
    keys = first + rows - oldest
    wanted = (rows > 0) & (keys <= room) & worthwhile(rows, keys)
    taken = wanted & ((keys * wanted).cumsum(0) <= room) & (wanted.cumsum(0) <= most)
    starts = functional.pad((keys * taken).cumsum(0), (1, 0))

    key = torch.arange(room, device=starts.device)
    used = key < starts[-1]
    owner = torch.searchsorted(starts[1:], key, right=True) * used
    position = key - (starts[:-1] - oldest).index_select(0, owner)
    entry = (batch.table_starts.index_select(0, owner) + position // shape.block_size) * used
    slots = (
        batch.block_table.index_select(0, entry) * shape.block_size + position % shape.block_size
    )
    others = replace(subset, batch=replace(batch, plans={}), members=members * ~taken)
    return Selection(taken, starts.int(), torch.where(used, slots, -1).int(), others)
