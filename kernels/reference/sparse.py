"""The ops of sparse and compressed attention, one row at a time."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.ops import Batch, Entries, Pages, Rotation
from splitserve.kernels.reference.attention import read_rows, rotate, write_rows


class SparseOps:
    def rotate_heads(
        self,
        x: Tensor,
        head_dim: int,
        positions: Tensor,
        rotation: Rotation,
        norm: Tensor | None = None,
        eps: float = 0.0,
    ) -> Tensor:
        heads = torch.unflatten(x, 1, (-1, head_dim))
        heads = heads if norm is None else functional.rms_norm(heads, [head_dim], norm, eps)
        pairs, distance, skipped = rotation.pairing(head_dim)
        turns = rotation.table[(positions - rotation.lag).clamp(min=0)]
        turns[:, pairs:] *= -1 if rotation.backwards else 1
        turned = rotate(heads[..., skipped:], turns[:, None], distance)
        return torch.cat([heads[..., :skipped], turned], dim=2).flatten(1)

    def append_entries(self, x: Tensor, pages: Pages, batch: Batch) -> None:
        completes = (batch.slots >= 0) & ((batch.positions + 1) % pages.tokens_per_entry == 0)
        planes = torch.unflatten(x[completes], 1, (1, -1, pages.data.shape[4]))
        write_rows(pages, _entry_slots(pages, batch.slots[completes]), planes)

    def compress(self, pages: Pages, batch: Batch, bias: Tensor, width: int) -> Tensor:
        run, runs = len(bias), bias.shape[1] // width
        out = bias.new_zeros(len(batch.positions), width)
        for row, tokens, planes in _read_by_row(Entries(pages, batch, window=runs * run)):
            if len(tokens) and (tokens[-1] + 1) % run == 0:
                planes[:, 1] += bias[tokens % run]
                is_own = (tokens > tokens[-1] - run)[:, None, None]
                own = torch.where(is_own, planes[..., -width:], planes[..., :width])
                out[row] = (own[:, 0] * own[:, 1].softmax(dim=0)).sum(dim=0)
        return out

    def select_entries(
        self, queries: Tensor, weights: Tensor, keys: Entries, top_k: int, most: int
    ) -> Tensor:
        out = torch.full((len(queries), top_k), -1, dtype=torch.int32, device=queries.device)
        for row, numbers, planes in _read_by_row(keys):
            products = queries[row].view(weights.shape[1], -1) @ planes[:, 0].T
            scores = (weights[row, :, None] * products.relu()).sum(dim=0)
            scores = scores.masked_fill(scores.isnan(), -torch.inf)
            best = scores.argsort(descending=True, stable=True)[:top_k]
            out[row, : len(best)] = numbers[best.sort().values]
        return out

    def sparse_attention(
        self,
        queries: Tensor,
        sources: Sequence[Entries],
        scale: float,
        value_width: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        width = sources[0].pages.data.shape[4]
        heads = torch.unflatten(queries, 1, (-1, width))
        out = torch.zeros_like(heads[..., :value_width])
        for parts in zip(*map(_read_by_row, sources), strict=True):
            row, keys = parts[0][0], torch.cat([planes[:, 0] for *_, planes in parts])
            scores = heads[row] * scale @ keys.T
            scores = scores if sinks is None else torch.cat([scores, sinks[:, None]], dim=1)
            out[row] = scores.softmax(dim=1)[:, : len(keys)] @ keys[:, :value_width]
        return out.flatten(1)


def _entry_slots(pages: Pages, token_slots: Tensor) -> Tensor:
    """From the slots of their last tokens."""
    blocks, offsets = token_slots // pages.block_tokens, token_slots % pages.block_tokens
    return blocks * pages.data.shape[3] + offsets // pages.tokens_per_entry


def _read_by_row(source: Entries) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each real row, the numbers of its entries, and those as [entries, planes, width]."""
    pages, batch = source.pages, source.batch
    run, size, positions = pages.tokens_per_entry, pages.block_tokens, batch.positions.tolist()
    spans = itertools.pairwise(batch.row_starts.tolist())
    for table_start, rows in zip(batch.table_starts.tolist(), spans, strict=True):
        for row in range(*rows):
            stop = (positions[row] + 1) // run
            first = max(source.first, stop - (source.window or stop))
            numbers = torch.arange(first, max(first, stop), device=pages.data.device)
            if source.chosen is not None:
                numbers = source.chosen[row, : len(numbers)]
            last = (numbers + 1) * run - 1
            slots = batch.block_table[table_start + last // size].long() * size + last % size
            yield row, numbers, read_rows(pages, _entry_slots(pages, slots))[:, 0]
