"""Runs a step's chunks through the model."""

import itertools
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor

from splitserve.common.cache.layout import blocks_for
from splitserve.common.cache.storage import Storage
from splitserve.common.engine.step import NO_SLOT, Chunk, Outcome, StepSize
from splitserve.common.models.decoder import Decoder
from splitserve.common.parallel.collectives import Collectives
from splitserve.common.sampling.sampler import sample
from splitserve.kernels.host_memory import map_bytes
from splitserve.kernels.ops import Batch, Ops

_CAPTURED_SHAPES = 256


class Runner:
    """A step's inputs always lie in the same buffer, so each shape is captured only once."""

    def __init__(
        self,
        ops: Ops,
        model: Decoder,
        collectives: Collectives,
        storage: Storage,
        max_rows: int,
        max_table_entries: int,
    ) -> None:
        self._ops = ops
        self._model = model
        self._collectives = collectives
        self._block_size = storage.kv.layout.block_size
        self._pages = {name: pool.pages_by_layer() for name, pool in storage.pools.items()}
        self._inputs = map_bytes(4 * (8 * max_rows + 1 + max_table_entries)).view(torch.int32)
        self._forward_for = lru_cache(_CAPTURED_SHAPES)(self._capture)

    def run(self, chunks: list[Chunk], padded: StepSize | None = None) -> list[Outcome]:
        """One outcome for each last chunk. For a leader; the others only call `forward`."""
        logits = self.forward(chunks, padded)  # [last chunks, vocab]
        last = [chunk for chunk in chunks if chunk.is_last]
        sampled = {row: (c.sampling, c.stop) for row, c in enumerate(last) if c.sampling}
        rows = logits if len(sampled) == len(last) else logits[list(sampled)]
        samples = iter(sample(self._ops, rows, list(sampled.values())) if sampled else ())
        return [
            next(samples) if row in sampled else logits[row].numpy().tobytes()
            for row in range(len(last))
        ]

    def forward(self, chunks: list[Chunk], padded: StepSize | None = None) -> Tensor:
        """`padded` is what the replicas that share experts have agreed on."""
        size = self._block_size
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        table: list[int] = []
        state_targets: list[int] = []
        row_starts, table_starts, logit_rows = [0], [], []
        for chunk in chunks:
            span = range(chunk.start, chunk.stop)
            tokens += chunk.tokens
            positions += span
            slots += [chunk.blocks[at // size] * size + at % size for at in span]
            state_targets += [NO_SLOT] * len(span)
            for position, slot in chunk.state_targets:
                state_targets[position - chunk.stop - 1] = slot
            row_starts.append(len(tokens))
            table_starts.append(len(table))
            table += chunk.blocks[: blocks_for(chunk.stop, size)]
            if chunk.is_last:
                logit_rows.append(len(tokens) - 1)

        state_sources = [chunk.state_source for chunk in chunks]
        parts = [
            tokens,
            logit_rows,
            state_sources,
            state_targets,
            positions,
            slots,
            row_starts,
            table_starts,
        ]
        flat = list(itertools.chain(*parts, table))
        self._inputs.numpy()[: len(flat)] = flat
        return self._forward_for(tuple(map(len, parts)), self._collectives.pad_to(padded))()

    def _capture(self, lengths: tuple[int, ...], _padded_rows: int) -> Callable[[], Tensor]:
        parts = self._inputs.tensor_split(list(itertools.accumulate(lengths)))
        tokens, logit_rows, sources, targets, positions, slots, row_starts, table_starts, table = (
            parts
        )
        batch = Batch(positions, slots, row_starts, table_starts, table, sources, targets)
        forward = partial(self._model, tokens, self._pages, batch, logit_rows)
        return self._ops.capture(forward)
