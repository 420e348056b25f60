"""A step's inputs, which always lie in one buffer so that a captured program finds them."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from splitserve.common.cache.layout import blocks_for
from splitserve.common.devices import Device
from splitserve.common.engine.shapes import Shape
from splitserve.common.engine.step import NO_SLOT, Chunk
from splitserve.kernels.ops import Batch


@dataclass(frozen=True, slots=True)
class Views:
    tokens: Tensor
    batch: Batch
    logit_rows: Tensor
    logit_slots: Tensor  # as `Batch.slots`, for those rows: -1 marks padding


class Inputs:
    def __init__(
        self,
        device: Device,
        block_size: int,
        max_rows: int,
        max_table_entries: int,
        looks_back: bool = False,
    ) -> None:
        self._looks_back = looks_back
        self._device = device
        self._block_size = block_size
        self._buffer = device.allocate(4 * (10 * max_rows + 1 + max_table_entries)).view(
            torch.int32
        )

    def views(self, shape: Shape) -> Views:
        parts = self._buffer.tensor_split(list(itertools.accumulate(self._lengths(shape))))
        tokens, positions, slots, targets, sources, table_starts, row_starts, *rest = parts
        logit_rows, logit_slots, previous, table = rest
        tables = row_starts, table_starts, table
        batch = Batch(positions, slots, *tables, sources, targets, shape.decode_only, previous)
        return Views(tokens, batch, logit_rows, logit_slots)

    def write(self, chunks: list[Chunk], shape: Shape, sampled: Tensor) -> None:
        """`sampled` has the previous step's tokens, which the host may not have seen yet."""
        values = self._device.upload(np.array(self._flatten(chunks, shape), np.int32))
        self._buffer[: len(values)].copy_(values)
        if any(chunk.tokens[0] < 0 for chunk in chunks):
            tokens = self._buffer[: shape.rows]
            promised = sampled.index_select(0, (-1 - tokens).clamp(min=0))
            tokens.copy_(torch.where(tokens < 0, promised, tokens))

    def _flatten(self, chunks: list[Chunk], shape: Shape) -> list[int]:
        size = self._block_size
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        previous: list[int] = []
        targets: list[int] = []
        table: list[int] = []
        logit_rows: list[int] = []
        row_starts, table_starts = [0], []
        for chunk in chunks:
            span = range(chunk.start, chunk.stop)
            tokens += chunk.tokens
            positions += span
            slots += [chunk.blocks[at // size] * size + at % size for at in span]
            if self._looks_back:
                previous += [chunk.blocks[(at - 1) // size] * size + (at - 1) % size for at in span]
            targets += [NO_SLOT] * len(span)
            for position, slot in chunk.state_targets:
                targets[position - span.stop - 1] = slot
            row_starts.append(len(tokens))
            table_starts.append(len(table))
            table += chunk.blocks[: blocks_for(span.stop, size)]
            logit_rows += range(len(tokens) - chunk.logit_rows, len(tokens))

        parts_and_padding = [
            (tokens, 0),
            (positions, 0),
            (slots, NO_SLOT),
            (targets, NO_SLOT),
            ([chunk.state_source for chunk in chunks], NO_SLOT),
            (table_starts, 0),
            (row_starts, len(tokens)),
            (logit_rows, 0),
            ([slots[row] for row in logit_rows], NO_SLOT),
            (previous, 0),
        ]
        flat: list[int] = []
        for (part, padding), length in zip(parts_and_padding, self._lengths(shape), strict=True):
            flat += part + [padding] * (length - len(part))
        return flat + table

    def _lengths(self, shape: Shape) -> list[int]:
        rows, sequences = [shape.rows] * 4, [shape.sequences] * 2 + [shape.sequences + 1]
        return [*rows, *sequences, *[shape.logit_rows] * 2, shape.rows * self._looks_back]
