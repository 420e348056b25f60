"""Divides attention among programs, on the device, by the sequences that a step really has.

A work item is a tile of one sequence's queries and one split of their positions. A sequence is
split in proportion to its share of the step's work, so a few queries over a long cache still fill
the card, and a step that fills it anyway is not split.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from splitserve.kernels.triton_ops.language import ceil_div, device_function, kernel

ITEM_FIELDS = tl.constexpr(4)
# Batch-invariant splits lie at fixed positions. Each is a unit longer than the one before, so that
# a few serve both short and long contexts, and the last has no end.
FIXED_SPLITS, _FIXED_UNIT = tl.constexpr(16), tl.constexpr(256)
# A sequence takes all of its fixed splits or none, so it may have this many times its share.
_FIXED_EXCESS = tl.constexpr(4)
_MOST_SPLITS = 128
_AT_ONCE = tl.constexpr(512)


class WorkList(NamedTuple):
    """Unused entries are -1. The items of split tiles come first, each tile's side by side."""

    items: Tensor  # [items, ITEM_FIELDS]: the sequence, the tile's first query, split, splits
    merges: Tensor  # the first item of each tile that is split


@dataclass(frozen=True, slots=True)
class Division:
    """How one launch divides its work. The counts are for one KV head."""

    fewest_rows: int  # it takes the sequences that have from this many rows
    most_rows: int  # to this many
    group: int
    tile_queries: int
    window: int  # 0 for none
    wanted_items: int  # enough to fill the card
    fixed_splits: bool
    longest: int  # no sequence has more positions

    @property
    def shortest_split(self) -> int:
        """Reading its keys must outweigh writing and merging its results."""
        return max(128, 4 * self.tile_queries)

    @property
    def most_splits(self) -> int:
        if self.fixed_splits:
            return min(FIXED_SPLITS.value, ceil_div(self.longest, _FIXED_UNIT.value))
        return min(_MOST_SPLITS, max(self.longest // self.shortest_split, 1))

    def room(self, rows: int, sequences: int) -> tuple[int, int]:
        """The most tiles, and items of split tiles, that a step of that shape can have."""
        sequences = min(sequences, rows // self.fewest_rows)
        tiles = min(
            rows * self.group // self.tile_queries + sequences,
            sequences * ceil_div(self.most_rows * self.group, self.tile_queries),
        )
        allowed = self.wanted_items * (_FIXED_EXCESS.value if self.fixed_splits else 1)
        return tiles, min(allowed, tiles * self.most_splits)


class _Step(NamedTuple):
    positions: tl.tensor
    row_starts: tl.tensor
    sequences: tl.tensor
    fewest_rows: tl.tensor
    most_rows: tl.tensor
    group: tl.tensor
    tile_queries: tl.tensor
    window: tl.tensor
    wanted_items: tl.tensor
    shortest_split: tl.tensor
    most_splits: tl.tensor


@device_function
def fixed_start(split: tl.tensor) -> tl.tensor:
    return tl.where(split < FIXED_SPLITS, split * (split + 1) // 2 * _FIXED_UNIT, 2**31 - 1)


@device_function
def _demand(
    step: _Step, members: tl.tensor, sequence: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each sequence's tiles (0 if it is not this launch's), the keys that they read, its end."""
    exists = sequence < step.sequences
    first_row = tl.load(step.row_starts + sequence, exists, other=0)
    rows = tl.load(step.row_starts + sequence + 1, exists, other=0) - first_row
    own = (rows >= step.fewest_rows) & (rows <= step.most_rows)
    if members is not None:
        own &= tl.load(members + sequence, exists, other=0) != 0
    stop = tl.load(step.positions + first_row, own, other=0) + rows
    keys = tl.where(step.window > 0, tl.minimum(stop, step.window + rows - 1), stop)
    tiles = tl.where(own, tl.cdiv(rows * step.group, step.tile_queries), 0)
    return tiles, keys.to(tl.int64), stop


@device_function
def _splits(
    step: _Step, keys: tl.tensor, stop: tl.tensor, work: tl.tensor, fixed_splits: tl.constexpr
) -> tl.tensor:
    """Shares are rounded down, so the split tiles' items fit in `Division.room`."""
    share = (keys * step.wanted_items // work).to(tl.int32)
    if fixed_splits:
        starts = fixed_start(tl.arange(0, FIXED_SPLITS))
        reached = tl.sum((starts[None, :] < stop[:, None]).to(tl.int32), axis=1)
        splits = tl.where((share > 1) & (reached <= share * _FIXED_EXCESS), reached, 1)
    else:
        splits = tl.minimum(share, keys.to(tl.int32) // step.shortest_split)
    return tl.maximum(tl.minimum(splits, step.most_splits), 1)


@kernel("merges", *_Step._fields)
def list_work(
    items: tl.tensor,
    merges: tl.tensor,
    members: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    sequences: tl.tensor,
    fewest_rows: tl.tensor,
    most_rows: tl.tensor,
    group: tl.tensor,
    tile_queries: tl.tensor,
    window: tl.tensor,
    wanted_items: tl.tensor,
    shortest_split: tl.tensor,
    most_splits: tl.tensor,
    fixed_splits: tl.constexpr,
) -> None:
    """Each program lists one sequence's items."""
    step = _Step(
        positions,
        row_starts,
        sequences,
        fewest_rows,
        most_rows,
        group,
        tile_queries,
        window,
        wanted_items,
        shortest_split,
        most_splits,
    )
    own, lane = tl.program_id(0), tl.arange(0, _AT_ONCE)
    own_tiles = _demand(step, members, own)[0]
    if own_tiles == 0:
        return
    work = own.to(tl.int64) * 0
    for start in range(0, sequences, _AT_ONCE):
        tiles, keys, stop = _demand(step, members, start + lane)
        work += tl.sum(tiles * keys)

    own_splits, split_items = own * 0, own * 0
    split_items_before, split_tiles_before, whole_tiles_before = own * 0, own * 0, own * 0
    for start in range(0, sequences, _AT_ONCE):
        tiles, keys, stop = _demand(step, members, start + lane)
        splits, before = _splits(step, keys, stop, work, fixed_splits), start + lane < own
        split_tiles = tl.where(splits > 1, tiles, 0)
        own_splits += tl.sum(tl.where(start + lane == own, splits, 0))
        split_items += tl.sum(split_tiles * splits)
        split_items_before += tl.sum(tl.where(before, split_tiles * splits, 0))
        split_tiles_before += tl.sum(tl.where(before, split_tiles, 0))
        whole_tiles_before += tl.sum(tl.where(before, tiles - split_tiles, 0))

    first_item = tl.where(own_splits > 1, split_items_before, split_items + whole_tiles_before)
    for start in range(0, own_tiles * own_splits, _AT_ONCE):
        tile, split = (start + lane) // own_splits, (start + lane) % own_splits
        item, exists = first_item + start + lane, tile < own_tiles
        fields = items + item * ITEM_FIELDS
        tl.store(fields, own, exists)
        # A sequence's later tiles have more to read, so they start first.
        tl.store(fields + 1, (own_tiles - 1 - tile) * tile_queries, exists)
        tl.store(fields + 2, split, exists)
        tl.store(fields + 3, own_splits, exists)
        tl.store(merges + split_tiles_before + tile, item, exists & (split == 0) & (own_splits > 1))
