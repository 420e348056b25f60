"""How a step's attention is divided among programs."""

import random
from collections import Counter

import pytest
import torch

from splitserve.kernels.ops import Batch
from splitserve.kernels.triton_ops.paged_attention import Subset
from splitserve.kernels.triton_ops.work_list import Division
from tests.kernels.operands import int32, padded


def listed(ops, chunks, division, padding=0):
    """From each chunk's first position and rows: the used items, and the merges."""
    positions = [at for start, rows in chunks for at in range(start, start + rows)]
    row_starts = int32([0] + [rows for _, rows in chunks]).cumsum(0).int()
    by_row, by_sequence = int32(positions), row_starts[1:]
    batch = Batch(by_row, by_row, row_starts, by_sequence, int32([]), by_sequence, by_row)
    batch = padded(batch, padding, padding)
    room = division.room(len(batch.positions), len(batch.table_starts))
    items, merges = (part.tolist() for part in ops._list(Subset(batch), division, *room))
    assert all(index < room[1] for index, item in enumerate(items) if item[3] > 1)
    return [item for item in items if item[0] >= 0], [first for first in merges if first >= 0]


def test_padding_sequences_change_no_split(ops):
    division = Division(1, 16, 4, 32, 0, 66, False, 1 << 20)
    chunks = [(30000, 5), (9999, 1)]
    items, merges = listed(ops, chunks, division)
    assert Counter(sequence for sequence, *_ in items) == {0: 49, 1: 16}
    assert listed(ops, chunks, division, padding=40) == (items, merges)


def test_a_step_that_fills_the_card_is_not_split_and_starts_with_its_longest_tiles(ops):
    items, merges = listed(ops, [(0, 2048)], Division(17, 2048, 4, 128, 0, 33, False, 1 << 20))
    assert (items, merges) == ([[0, first, 0, 1] for first in range(8064, -1, -128)], [])


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("sequences", [3, 8, pytest.param(600, marks=pytest.mark.slow)])
def test_every_split_of_every_tile_is_listed_once(ops, fixed, sequences):
    draw = random.Random(sequences)
    chunks = [(int(2 ** draw.uniform(0, 17)), draw.choice([1, 2, 9, 40])) for _ in range(sequences)]
    chunks[-1] = 2**17, 9
    items, merges = listed(ops, chunks, Division(2, 30, 3, 16, 0, 8 * sequences, fixed, 1 << 20))
    splits = {sequence: count for sequence, _, _, count in items}
    assert sorted(items) == [
        [sequence, first, split, splits[sequence]]
        for sequence, (_, rows) in enumerate(chunks)
        if 2 <= rows <= 30
        for first in range(0, 3 * rows, 16)
        for split in range(splits[sequence])
    ]
    assert merges == [at for at, item in enumerate(items) if item[2] == 0 and item[3] > 1] != []
    for first in merges:
        tile = torch.tensor(items[first : first + items[first][3]])
        assert (tile[:, :2] == tile[0, :2]).all()
