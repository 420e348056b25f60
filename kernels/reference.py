"""Every op in plain torch: the tests' reference, and the fallback where no compiler exists.

Torch picks its summation order by shape, so these ops are not batch-invariant.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.ops import Batch, Draws, HeadNorms, PackedWeight, Pages


class TorchOps:
    name = "torch"

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> PackedWeight:
        return PackedWeight(weight, None if bias is None else bias.float(), *weight.shape)

    def empty(self, rows: int, width: int) -> Tensor:
        return torch.empty(rows, width, dtype=torch.float32)

    def embed(self, ids: Tensor, table: PackedWeight, first: int = 0) -> Tensor:
        held = (ids >= first) & (ids < first + table.outputs)
        out = torch.zeros(len(ids), table.inputs, dtype=torch.float32)
        out[held] = table.data[ids[held] - first].float()
        return out

    def linear(self, x: Tensor, weight: PackedWeight) -> Tensor:
        out = functional.linear(x.to(weight.data.dtype), weight.data).float()
        return out if weight.bias is None else out + weight.bias

    def add_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        if x is not None:
            residual += x
        return functional.rms_norm(residual, weight.shape, weight, eps)

    def gated_silu(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, dim=-1)
        return functional.silu(gate) * value

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        return x[indices]

    def rope_append(
        self, qkv: Tensor, pages: Pages, batch: Batch, rotations: Tensor, norms: HeadNorms | None
    ) -> Tensor:
        _, kv_heads, _, _, head_dim = pages.data.shape
        heads = torch.unflatten(qkv, 1, (-1, head_dim))  # [rows, heads, head_dim]
        queries, keys, values = heads.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
        if norms is not None:
            queries = functional.rms_norm(queries, [head_dim], norms.query, norms.eps)
            keys = functional.rms_norm(keys, [head_dim], norms.key, norms.eps)
        rotation = rotations[batch.positions].unsqueeze(1)
        entries = torch.stack([_rotate(keys, rotation), values], dim=2)
        stored = batch.slots >= 0
        _write(pages, batch.slots[stored], entries[stored])
        return _rotate(queries, rotation).flatten(1)

    def attention(
        self, queries: Tensor, pages: Pages, batch: Batch, scale: float, window: int | None
    ) -> Tensor:
        _, kv_heads, _, block_size, head_dim = pages.data.shape
        out = torch.empty_like(queries)
        starts = batch.row_starts.tolist()
        for sequence, table_start in enumerate(batch.table_starts.tolist()):
            rows = slice(starts[sequence], starts[sequence + 1])
            positions = batch.positions[rows]
            if not len(positions):
                continue
            context = torch.arange(int(positions[-1]) + 1)
            blocks = batch.block_table[table_start + context // block_size]
            entries = _read(pages, blocks * block_size + context % block_size)
            keys, values = entries.permute(2, 1, 0, 3)  # [kv_heads, context, head_dim]
            grouped = torch.unflatten(queries[rows], 1, (kv_heads, -1, head_dim))
            scores = torch.einsum("rhgd,hcd->hgrc", grouped * scale, keys)
            # A hidden score does no harm, but a hidden value would still be multiplied by 0.
            faulty = ~values.isfinite().all(dim=-1)
            scores.masked_fill_(faulty[:, None, None], torch.nan)
            values = values.masked_fill(faulty[..., None], 0)
            age = positions[:, None] - context
            scores.masked_fill_((age < 0) | (age >= (window or len(context))), -torch.inf)
            out[rows] = torch.einsum("hgrc,hcd->rhgd", scores.softmax(dim=-1), values).flatten(1)
        return out

    def copy_tokens(
        self, source: Pages, source_slots: Tensor, target: Pages, target_slots: Tensor
    ) -> None:
        if source.data.dtype != target.data.dtype:
            _write(target, target_slots, _read(source, source_slots))
            return
        origin, destination = _index(source, source_slots), _index(target, target_slots)
        target.data[destination] = source.data[origin]
        if source.scales is not None and target.scales is not None:
            target.scales[destination] = source.scales[origin]

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        tokens = [_draw(logits[row], draws, row) for row in range(len(logits))]
        return torch.tensor(tokens, dtype=torch.int32)

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        return logits.logsumexp(dim=-1)

    def call_out(self, function: Callable[..., None], *tensors: Tensor) -> None:
        function(*tensors)

    def capture(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return compute


def _index(pages: Pages, slots: Tensor) -> tuple[Tensor, slice, slice, Tensor]:
    block_size = pages.data.shape[3]
    return slots // block_size, slice(None), slice(None), slots % block_size


def _read(pages: Pages, slots: Tensor) -> Tensor:
    """[tokens, heads, planes, width] float32."""
    index = _index(pages, slots)
    rows = pages.data[index].float()
    return rows if pages.scales is None else rows * pages.scales[index][..., None]


def _write(pages: Pages, slots: Tensor, rows: Tensor) -> None:
    index, dtype = _index(pages, slots), pages.data.dtype
    if pages.scales is not None:
        largest = 127 if dtype == torch.int8 else torch.finfo(dtype).max
        peaks = rows.abs().amax(dim=-1, keepdim=True)
        scales = torch.where(peaks.isfinite(), peaks / largest, torch.nan)
        pages.scales[index] = scales[..., 0]
        rows = torch.where(scales > 0, rows / scales, 0).clamp(-largest, largest)
        if dtype == torch.int8:
            rows = rows.round()
    pages.data[index] = rows.to(dtype)


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation.chunk(2, dim=-1)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _draw(logits: Tensor, draws: Draws, row: int) -> int:
    peak = logits.max()
    if not peak.isfinite():
        return -1
    if draws.temperature[row] == 0:
        return int(logits.argmax())
    weights = ((logits - peak) / draws.temperature[row]).exp().double()
    ranked = weights.sort(descending=True).values
    if 0 < draws.top_k[row] < len(ranked):
        ranked = ranked[ranked >= ranked[draws.top_k[row] - 1]]
    if draws.top_p[row] < 1:
        mass = ranked.cumsum(0)
        ranked = ranked[: int(torch.searchsorted(mass, draws.top_p[row] * mass[-1])) + 1]
    weights[weights < ranked[-1]] = 0
    return int((weights / _exponential_variates(int(draws.keys[row]), len(weights))).argmax())


def _exponential_variates(key: int, count: int) -> Tensor:
    """From the first `count` outputs of SplitMix64, seeded with `key`."""
    z = np.arange(1, count + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15 + key % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    uniform = (((z ^ z >> 31) >> 12) + 0.5) * 2.0**-52
    return torch.from_numpy(-np.log1p(-uniform))
