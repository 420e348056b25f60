"""A step's inputs, which always lie in one buffer so that a captured program finds them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.common.device.device import Device
from splitserve.common.runner.block_tables import Extension, TableRows
from splitserve.common.runner.shapes import Shape
from splitserve.common.scheduler.step import NO_SLOT, Chunk
from splitserve.kernels.ops import Batch

Integers = NDArray[np.signedinteger[Any]]


@dataclass(frozen=True, slots=True)
class Views:
    tokens: Tensor
    batches: list[Batch]  # one for each block table
    logit_rows: Tensor
    logit_slots: Tensor  # as `Batch.slots`, for those rows: -1 marks padding
    adapter_slots: tuple[Tensor, Tensor]  # of all rows, and of those. Empty unless any has one


class Inputs:
    def __init__(
        self,
        device: Device,
        block_size: int,
        groups: list[int],
        max_rows: int,
        max_sequences: int,
        max_table_entries: int,
        looks_back: bool = False,
    ) -> None:
        """It keeps the block tables of those cache `groups`. The limits are for each."""
        self._looks_back = looks_back
        self._device = device
        self._block_size = block_size
        self._groups = groups
        self._buffer = device.allocate(4 * ((10 + 2 * len(groups)) * max_rows + 1)).view(
            torch.int32
        )
        self._table = device.allocate(4 * len(groups) * max_table_entries).view(torch.int32)
        self._table_on_host = np.zeros(len(groups) * max_table_entries, np.int32)
        self._table_rows = TableRows(len(groups) * max_sequences)
        self._table_width = max_table_entries // max_sequences

    def views(self, shape: Shape) -> Views:
        parts = self._buffer.tensor_split(list(itertools.accumulate(self._lengths(shape))))
        tokens, positions, targets, sources, row_starts, *rest = parts
        logit_rows, logit_slots, previous, adapters, logit_adapters, *by_group, _ = rest
        shared = self._table, sources, targets, shape.decode_only, previous
        batches = [
            Batch(positions, slots, row_starts, table_starts, *shared)
            for slots, table_starts in zip(by_group[::2], by_group[1::2], strict=True)
        ]
        return Views(tokens, batches, logit_rows, logit_slots, (adapters, logit_adapters))

    def write(self, chunks: list[Chunk], shape: Shape, sampled: Tensor) -> None:
        """`sampled` has the previous step's tokens, which the host may not have seen yet."""
        tables = [chunk.tables[group] for group in self._groups for chunk in chunks]
        rows, extensions = self._table_rows.update(tables)
        if extensions:
            self._extend_table(extensions)
        table_starts = (rows * self._table_width).reshape(len(self._groups), len(chunks))
        values = self._flatten(chunks, table_starts, shape)
        self._buffer[: len(values)].copy_(self._device.upload(values))
        if len(promised := np.flatnonzero(values[: shape.rows] < 0)):
            tokens = sampled.index_select(0, self._device.upload(-1 - values[promised]))
            self._buffer.scatter_(0, self._device.upload(promised), tokens)

    def _extend_table(self, extensions: list[Extension]) -> None:
        places: list[int] = []
        blocks: list[int] = []
        for row, start, new in extensions:
            assert start + len(new) <= self._table_width
            places += range(first := row * self._table_width + start, first + len(new))
            blocks += new
        at, values = _integers(places), np.array(blocks, np.int32)
        self._table_on_host[at] = values
        self._table.scatter_(0, self._device.upload(at), self._device.upload(values))

    def _flatten(self, chunks: list[Chunk], table_starts: Integers, shape: Shape) -> Integers:
        starts = _integers([chunk.start for chunk in chunks])
        if shape.decode_only:
            tokens = _integers([chunk.tokens[0] for chunk in chunks])
            counts, positions, tables = np.ones_like(starts), starts, table_starts
        else:
            tokens = _integers([token for chunk in chunks for token in chunk.tokens])
            counts = _integers([len(chunk.tokens) for chunk in chunks])
            positions, tables = _runs(starts + counts, counts), table_starts.repeat(counts, axis=1)
        row_stops = counts.cumsum()
        slots = self._slots(tables, positions)  # [groups, rows]
        previous = self._slots(tables[0], np.maximum(positions - 1, 0)) if self._looks_back else ()
        logit_rows = _runs(row_stops, _integers([chunk.logit_rows for chunk in chunks]))
        adapted = chunks if shape.adapted else []
        adapters = _integers([chunk.adapter_slot for chunk in adapted]).repeat(
            counts[: len(adapted)]
        )
        sources: list[int] = []
        targets: list[int] = []
        if chunks and chunks[0].state_targets:  # the model is recurrent
            sources, targets = [chunk.state_source for chunk in chunks], [NO_SLOT] * len(tokens)
            for chunk, offset in zip(chunks, (row_stops - counts - starts).tolist(), strict=True):
                for computed, slot in chunk.state_targets:
                    targets[offset + computed - 1] = slot

        parts_and_padding: list[tuple[Sequence[int] | Integers, int]] = [
            (tokens, 0),
            (positions, 0),
            (targets, NO_SLOT),
            (sources, NO_SLOT),
            (row_stops - counts, len(tokens)),
            (logit_rows, 0),
            (slots[0][logit_rows], NO_SLOT),
            (previous, 0),
            (adapters, NO_SLOT),
            (adapters[logit_rows] if adapted else (), NO_SLOT),
        ]
        for index in range(len(self._groups)):
            parts_and_padding += (slots[index], NO_SLOT), (table_starts[index], 0)
        lengths = self._lengths(shape)
        flat = np.array([padding for _, padding in parts_and_padding], np.int32).repeat(lengths)
        offsets = itertools.accumulate(lengths, initial=0)
        for (part, _), offset in zip(parts_and_padding, offsets, strict=False):
            flat[offset : offset + len(part)] = part
        return flat

    def _slots(self, tables: Integers, positions: Integers) -> Integers:
        index, offset = np.divmod(positions, self._block_size)
        slots: Integers = self._table_on_host[tables + index] * self._block_size + offset
        return slots

    def _lengths(self, shape: Shape) -> list[int]:
        rows, sequences, logit_rows = shape.rows, shape.sequences, shape.logit_rows
        shared = [rows, rows, rows, sequences, sequences + 1, logit_rows, logit_rows]
        shared += rows * self._looks_back, rows * shape.adapted, logit_rows * shape.adapted
        return [*shared, *[rows, sequences] * len(self._groups)]


def _integers(values: list[int]) -> Integers:
    return np.fromiter(values, np.int64, len(values))


def _runs(stops: Integers, counts: Integers) -> Integers:
    """The last `count` numbers before each stop, end to end."""
    numbers: Integers = (stops - counts.cumsum()).repeat(counts)
    numbers += np.arange(len(numbers))
    return numbers
