"""How the recurrences find their states. Their grids begin with the head and the sequence."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from splitserve.kernels.ops import Batch, RecurrentState
from splitserve.kernels.triton_ops.language import device_function, kernel, load_wide
from splitserve.kernels.triton_ops.launcher import Launcher

LONGEST_STEPWISE = 8  # a sequence with more rows goes in chunks
AT_ONCE = tl.constexpr(1024)
_COPIERS = 8  # programs for each sequence


class Slots(NamedTuple):
    data: tl.tensor
    slot_stride: tl.tensor
    head_stride: tl.tensor
    copies: tl.tensor  # [sequences, heads, state]: the sources that another sequence overwrites
    copied: tl.tensor  # [sequences], whether each has a copy
    heads: tl.constexpr
    head_dim: tl.constexpr
    groups: tl.constexpr
    state_size: tl.constexpr


class SlotOps(Launcher):
    def _state_layout(
        self, state: RecurrentState, batch: Batch
    ) -> tuple[Slots, Tensor, Tensor, Tensor]:
        """A recurrence's first arguments. After this, its programs may write any slot."""
        rows, sequences = len(batch.state_targets), len(batch.state_sources)
        slots = Slots._make(
            [
                state.ssm,
                *state.ssm.stride()[:2],
                self._workspace(sequences, *state.ssm.shape[1:]),
                self._workspace(sequences, dtype=torch.int32),
                *map(tl.constexpr, (state.heads, state.head_dim, state.groups, state.state_size)),
            ]
        )
        layout = slots, batch.row_starts, batch.state_sources, batch.state_targets
        self._launch(save_sources, (sequences, min(_COPIERS, state.heads)), *layout, rows)
        return layout


@device_function
def state_at(slots: Slots, slot: tl.tensor, head: tl.tensor) -> tl.tensor:
    return (
        slots.data + slot.to(tl.int64) * slots.slot_stride + head.to(tl.int64) * slots.head_stride
    )


@device_function
def _copy_at(slots: Slots, sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    size: tl.constexpr = slots.state_size * slots.head_dim
    return slots.copies + (sequence.to(tl.int64) * slots.heads + head) * size


@kernel("row_starts", "sources", "targets", "rows")
def save_sources(
    slots: Slots, row_starts: tl.tensor, sources: tl.tensor, targets: tl.tensor, rows: tl.tensor
) -> None:
    """Programs run in no order, so a source that another sequence writes is read from a copy."""
    size: tl.constexpr = slots.state_size * slots.head_dim
    sequence, lane = tl.program_id(0), tl.arange(0, AT_ONCE)
    source = tl.load(sources + sequence)
    first_row, stop_row = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    clashes = tl.zeros([AT_ONCE], tl.int32)
    for start in range(0, rows, AT_ONCE):
        row = start + lane
        foreign = (row < first_row) | ((row >= stop_row) & (row < rows))
        clashes |= (tl.load(targets + row, foreign, other=-1) == source).to(tl.int32)
    endangered = (source >= 0) & (tl.max(clashes) > 0)
    tl.store(slots.copied + sequence, endangered.to(tl.int32))
    if endangered:
        for head in range(tl.program_id(1), slots.heads, tl.num_programs(1)):
            index = tl.cast(head, tl.int32)
            for start in range(0, size, AT_ONCE):
                at = start + lane
                values = tl.load(state_at(slots, source, index) + at, at < size)
                tl.store(_copy_at(slots, sequence, index) + at, values, at < size)


@device_function
def starting_state(
    slots: Slots, sources: tl.tensor, offsets: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    head, sequence = tl.program_id(0), tl.program_id(1)
    source, copied = tl.load(sources + sequence), tl.load(slots.copied + sequence) > 0
    start = tl.where(copied, _copy_at(slots, sequence, head), state_at(slots, source, head))
    return load_wide(start + offsets, mask & (source >= 0))


@device_function
def band_columns(slots: Slots, head: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where the head's x, B and C begin in a row."""
    b = slots.heads * slots.head_dim + head // (slots.heads // slots.groups) * slots.state_size
    return head * slots.head_dim, b, b + slots.groups * slots.state_size
