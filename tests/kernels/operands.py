"""The ops' inputs, laid out as a worker lays them out."""

import copy
import dataclasses
import itertools

import torch

from splitserve.kernels.ops import AttentionOptions, Batch, Pages

SCALED_DTYPES = [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, *SCALED_DTYPES]
ATTENTION_OPTIONS = ["chunked", "score_cap", "sinks"]


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def strided(rows, width):
    """Random activations, cut from wider ones that are NaN elsewhere."""
    return torch.full([rows, width + 5], torch.nan)[:, 2:-3].normal_()


def stack_of(backend, matrices, dtype=None):
    stack = backend.empty_stack(*matrices.shape, dtype or matrices.dtype)
    for index, matrix in enumerate(matrices):
        backend.pack_into(stack, index, matrix.T.contiguous().T)
    return stack


def padded(batch, rows, sequences):
    """With that many more rows and sequences, and a block table that runs on into garbage."""

    def longer(indices, count, value):
        return torch.cat([indices, int32([value] * count)])

    return dataclasses.replace(
        batch,
        positions=longer(batch.positions, rows, 0),
        slots=longer(batch.slots, rows, -1),
        state_targets=longer(batch.state_targets, rows, -1),
        row_starts=longer(batch.row_starts, sequences, int(batch.row_starts[-1])),
        table_starts=longer(batch.table_starts, sequences, 0),
        state_sources=longer(batch.state_sources, sequences, -1),
        block_table=longer(batch.block_table, 50, 2**30),
    )


def with_scattered_table(batch):
    """The sequences' runs of blocks lie in reverse order, with garbage before each."""
    runs = batch.block_table.tensor_split(batch.table_starts[1:].tolist())
    table, starts = [], []
    for run in reversed(runs):
        starts.insert(0, len(table) + 3)
        table += [2**30] * 3 + run.tolist()
    return dataclasses.replace(batch, table_starts=int32(starts), block_table=int32(table))


def with_nan_rows(x, rows):
    return torch.cat([x, x.new_full([rows, x.shape[1]], torch.nan)])


def rotations(positions, head_dim):
    angles = torch.rand(positions, head_dim // 2) * 7
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def attention_options(name, heads):
    """A window, and options of which only that one is set."""
    value = {"chunked": True, "score_cap": 1.5, "sinks": 3 + 3 * torch.randn(heads)}[name]
    return 70 if name == "chunked" else None, AttentionOptions(**{name: value})


class Cache:
    """The second of two layers, NaN until written, whose blocks are dealt in a random order."""

    def __init__(self, lengths, kv_heads, head_dim, block_size, dtype, planes=2, run=1):
        """An entry stands for a `run` of tokens."""
        counts = [-(-length // block_size) for length in lengths]
        self.tables = [t.tolist() for t in torch.randperm(sum(counts)).split(counts)]
        self._tokens, entries = (run, block_size), -(-block_size // run)
        self._dtype, self._page_shape = dtype, (entries, head_dim)
        self._data_bytes = entries * head_dim * dtype.itemsize
        self._scale_bytes = 4 * entries * (dtype in SCALED_DTYPES)
        page_bytes = self._data_bytes + -self._data_bytes % 4 + self._scale_bytes
        shape = (sum(counts) + 1, kv_heads, 2, planes, page_bytes)
        self.memory = torch.full(shape, 0xFF, dtype=torch.uint8)

    @property
    def pages(self):
        layer = self.memory[:, :, 1]
        data = layer[..., : self._data_bytes].view(self._dtype).unflatten(-1, self._page_shape)
        scales = layer[..., -self._scale_bytes :].view(torch.float32) if self._scale_bytes else None
        return Pages(data, scales, *self._tokens)

    def twin(self):
        return copy.deepcopy(self)

    def batch(self, spans):
        """From (sequence, start, stop) triples."""
        _, size = self._tokens
        rows = [(self.tables[s], at) for s, start, stop in spans for at in range(start, stop)]
        parts = [
            [at for _, at in rows],
            [table[at // size] * size + at % size for table, at in rows],
            [0, *itertools.accumulate(stop - start for _, start, stop in spans)],
            [0, *itertools.accumulate(len(self.tables[s]) for s, _, _ in spans)][:-1],
            [block for s, _, _ in spans for block in self.tables[s]],
            [-1] * len(spans),
            [-1] * len(rows),
        ]
        return Batch(*map(int32, parts))
