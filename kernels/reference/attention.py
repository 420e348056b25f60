"""The ops that read and write pages."""

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.ops import (
    PLAIN_APPEND,
    PLAIN_ATTENTION,
    AppendOptions,
    AttentionOptions,
    Batch,
    HeadNorms,
    Pages,
)


class AttentionOps:
    def rope_append(
        self,
        qkv: Tensor,
        pages: Pages,
        batch: Batch,
        rotations: Tensor | None,
        norms: HeadNorms | None,
        options: AppendOptions = PLAIN_APPEND,
    ) -> Tensor:
        _, kv_heads, _, _, head_dim = pages.data.shape
        query_heads = options.query_heads(qkv, pages)
        if padding := options.value_padding:
            qk, narrow = qkv.tensor_split([(query_heads + kv_heads) * head_dim], dim=1)
            wide = functional.pad(torch.unflatten(narrow, 1, (kv_heads, -1)), (0, padding))
            qkv = torch.cat([qk, wide.flatten(1)], dim=1)
        heads = torch.unflatten(qkv, 1, (-1, head_dim))  # [rows, heads, head_dim]
        queries, rest = heads.tensor_split([query_heads], dim=1)

        def normed(x: Tensor, weight: Tensor | None) -> Tensor:
            if norms is None or weight is None:
                return x
            return functional.rms_norm(x, [head_dim], weight, norms.eps)

        def rotated(x: Tensor) -> Tensor:
            if rotations is None:
                return x
            return rotate(x, rotations[batch.positions].unsqueeze(1), options.pair_distance)

        if options.parts != "q":
            keys = rotated(normed(rest[:, :kv_heads], norms.key if norms else None))
            values = normed(rest[:, -kv_heads:], norms.value if norms else None)
            write_rows(pages, batch.slots, torch.stack([keys, values], dim=2))
        queries = rotated(normed(queries, norms.query if norms else None)).flatten(1)
        scales = options.query_scales
        return queries if scales is None else queries * scales[batch.positions, None]

    def latent_append(
        self,
        queries: Tensor,
        absorbed: Tensor,
        latent: Tensor,
        pages: Pages,
        batch: Batch,
        rotations: Tensor | None,
        norm: Tensor,
        eps: float,
    ) -> Tensor:
        rank, rope = len(norm), latent.shape[1] - len(norm)
        rotation = latent[:, :0] if rotations is None else rotations[batch.positions]
        normed = functional.rms_norm(latent[:, :rank], [rank], norm, eps)
        keys = torch.cat([normed, rotate(latent[:, rank:], rotation)], dim=1)
        write_rows(pages, batch.slots, keys[:, None, None])
        heads = torch.unflatten(absorbed, 1, (-1, rank))  # [rows, heads, rank]
        rope_parts = torch.unflatten(queries, 1, (heads.shape[1], -1))[..., -rope:]
        return torch.cat([heads, rotate(rope_parts, rotation[:, None])], dim=2).flatten(1)

    def attention(
        self,
        queries: Tensor,
        pages: Pages,
        batch: Batch,
        scale: float,
        window: int | None,
        value_width: int | None = None,
        options: AttentionOptions = PLAIN_ATTENTION,
    ) -> Tensor:
        _, kv_heads, _, block_size, head_dim = pages.data.shape
        out = queries.new_empty(
            len(queries), queries.shape[1] // head_dim * (value_width or head_dim)
        )
        starts = batch.row_starts.tolist()
        for sequence, table_start in enumerate(batch.table_starts.tolist()):
            rows = slice(starts[sequence], starts[sequence + 1])
            positions = batch.positions[rows]
            if not len(positions):
                continue
            context = torch.arange(int(positions[-1]) + 1, device=positions.device)
            oldest = torch.zeros_like(positions)
            if window:
                oldest = positions - (positions % window if options.chunked else window - 1)
            # The blocks behind a window may be another sequence's by now.
            kept = context.clamp(min=int(oldest[0]))
            blocks = batch.block_table[table_start + kept // block_size]
            entries = read_rows(pages, blocks * block_size + kept % block_size)
            planes = entries.permute(2, 1, 0, 3)  # [planes, kv_heads, context, head_dim]
            keys, values = planes[0], planes[-1, ..., :value_width]
            grouped = torch.unflatten(queries[rows], 1, (kv_heads, -1, head_dim))
            scores = torch.einsum("rhgd,hcd->hgrc", grouped * scale, keys)
            if cap := options.score_cap:
                scores = cap * torch.tanh(scores / cap)
            # A hidden score does no harm, but a hidden value would still be multiplied by 0.
            faulty = ~values.isfinite().all(dim=-1)
            scores.masked_fill_(faulty[:, None, None], torch.nan)
            values = values.masked_fill(faulty[..., None], 0)
            oldest = oldest.clamp(min=options.first_position)
            newest = positions if batch.horizons is None else batch.horizons[rows]
            hidden = (context < oldest[:, None]) | (context > newest[:, None])
            scores.masked_fill_(hidden, -torch.inf)
            if options.sinks is not None:
                sinks = options.sinks.view(kv_heads, -1, 1, 1).expand(-1, -1, len(positions), 1)
                scores = torch.cat([scores, sinks], dim=-1)
            weights = scores.softmax(dim=-1)[..., : len(context)]
            out[rows] = torch.einsum("hgrc,hcd->rhgd", weights, values).flatten(1)
        return out

    def copy_tokens(
        self, source: Pages, source_slots: Tensor, target: Pages, target_slots: Tensor
    ) -> None:
        if source.data.dtype != target.data.dtype:
            write_rows(target, target_slots, read_rows(source, source_slots))
            return
        kept = target_slots >= 0
        origin, destination = _index(source, source_slots[kept]), _index(target, target_slots[kept])
        target.data[destination] = source.data[origin]
        if source.scales is not None and target.scales is not None:
            target.scales[destination] = source.scales[origin]


def _index(pages: Pages, slots: Tensor) -> tuple[Tensor, slice, slice, Tensor]:
    block_size = pages.data.shape[3]
    return slots // block_size, slice(None), slice(None), slots % block_size


def read_rows(pages: Pages, slots: Tensor) -> Tensor:
    """[tokens, heads, planes, width] float32."""
    index = _index(pages, slots)
    rows = pages.data[index].float()
    return rows if pages.scales is None else rows * pages.scales[index][..., None]


def write_rows(pages: Pages, slots: Tensor, rows: Tensor) -> None:
    slots, rows = slots[slots >= 0], rows[slots >= 0]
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


def rotate(heads: Tensor, rotation: Tensor, distance: int | None = None) -> Tensor:
    cos, sin = rotation.tensor_split(2, dim=-1)
    pair, distance = torch.arange(cos.shape[-1], device=heads.device), distance or cos.shape[-1]
    at = pair // distance * 2 * distance + pair % distance
    first, second, out = heads[..., at], heads[..., at + distance], heads.clone()
    out[..., at], out[..., at + distance] = first * cos - second * sin, second * cos + first * sin
    return out
