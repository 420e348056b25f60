"""Norms and rotates queries and keys, and appends keys and values to their pages.

Each kernel gives its first programs the queries, and the rest the pages.
"""

import triton.language as tl
from torch import Tensor

from splitserve.kernels.ops import PLAIN_APPEND, AppendOptions, Batch, HeadNorms, Pages, Rotation
from splitserve.kernels.triton_ops.language import (
    Rows,
    ceil_div,
    cells,
    device_function,
    kernel,
    load_wide,
    power_of_two,
    rows_of,
)
from splitserve.kernels.triton_ops.launcher import Launcher
from splitserve.kernels.triton_ops.norms import inverse_rms
from splitserve.kernels.triton_ops.pages import KernelPages, kernel_pages, peaks_of, store_rows
from splitserve.kernels.triton_ops.tuning import RowTile


class AppendOps(Launcher):
    def rope_append(
        self,
        qkv: Tensor,
        pages: Pages,
        batch: Batch,
        rotations: Tensor | None,
        norms: HeadNorms | None,
        options: AppendOptions = PLAIN_APPEND,
    ) -> Tensor:
        rows, (_, kv_heads, _, _, head_dim) = len(qkv), pages.data.shape
        query_heads, (pairs, distance) = options.query_heads(qkv, pages), options.pairing(rotations)
        stored = 0 if options.parts == "q" else rows * kv_heads
        out, tile = self.empty(rows, query_heads * head_dim), RowTile.whole(head_dim)
        self._launch(
            append_heads,
            (ceil_div(rows * query_heads, tile.rows) + ceil_div(stored, tile.rows),),
            out=out,
            qkv=rows_of(qkv),
            pages=kernel_pages(pages, self._gpu),
            positions=batch.positions,
            slots=batch.slots,
            rotations=rotations,
            query_scales=options.query_scales,
            query_norm=norms.query if norms else None,
            key_norm=norms.key if norms else None,
            value_norm=norms.value if norms else None,
            eps=float(norms.eps if norms else 0),
            rows=rows,
            query_heads=query_heads,
            kv_heads=kv_heads,
            key_to_value=kv_heads * head_dim if options.parts == "qkv" else 0,
            value_padding=options.value_padding,
            pairs=pairs,
            distance=distance,
            tile_heads=tile.rows,
            tile_columns=tile.columns,
        )
        return out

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
        rows, rank, rope = len(latent), len(norm), latent.shape[1] - len(norm)
        heads, tile = absorbed.shape[1] // rank, RowTile.whole(rank)
        out = self.empty(rows, heads * (rank + rope))
        self._launch(
            append_latents,
            (ceil_div(rows * heads, tile.rows) + ceil_div(rows, tile.rows),),
            out,
            *map(rows_of, (queries, absorbed, latent)),
            pages=kernel_pages(pages, self._gpu),
            positions=batch.positions,
            slots=batch.slots,
            rotations=rotations,
            norm=norm,
            eps=float(eps),
            rows=rows,
            heads=heads,
            query_width=queries.shape[1] // heads,
            rank=rank,
            tile_heads=tile.rows,
            padded_rank=tile.columns,
            padded_rope=power_of_two(rope),
        )
        return out

    def rotate_heads(
        self,
        x: Tensor,
        head_dim: int,
        positions: Tensor,
        rotation: Rotation,
        norm: Tensor | None = None,
        eps: float = 0.0,
    ) -> Tensor:
        (rows, width), tile = x.shape, RowTile.whole(head_dim)
        out, (pairs, distance, skipped) = self.empty(rows, width), rotation.pairing(head_dim)
        self._launch(
            turn_heads,
            (ceil_div(rows * width // head_dim, tile.rows),),
            out=out,
            x=rows_of(x),
            positions=positions,
            rotations=rotation.table,
            norm=norm,
            eps=float(eps),
            rows=rows,
            heads=width // head_dim,
            width=head_dim,
            pairs=pairs,
            distance=distance,
            skipped=skipped,
            lag=rotation.lag,
            backwards=rotation.backwards,
            tile_heads=tile.rows,
            tile_columns=tile.columns,
        )
        return out


@device_function
def _own_heads(
    tile: tl.tensor, rows: tl.tensor, heads: tl.constexpr, tile_heads: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile of the (row, head) pairs, and which of them exist."""
    pair = tile * tile_heads + tl.arange(0, tile_heads)
    return (pair // heads).to(tl.int64), pair % heads, pair < rows * heads


@device_function
def _rotated(
    heads: tl.tensor,
    mask: tl.tensor,
    position: tl.tensor,
    rotations: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    width: tl.constexpr,
    pairs: tl.constexpr,
    distance: tl.constexpr,
    skipped: tl.constexpr = 0,
    backwards: tl.constexpr = False,
) -> tl.tensor:
    """Loads from a pointer to each head. `rotations` and `norm` may be None."""
    column = tl.arange(0, mask.shape[1])[None, :]
    values = load_wide(heads[:, None] + column, mask)
    if norm is not None:
        scales = inverse_rms(values * values, width, eps)
        values = values * scales * load_wide(norm + column, column < width)
    if rotations is not None:
        place = column - skipped
        pair = place // (2 * distance) * distance + place % distance
        is_first, is_paired = place // distance % 2 == 0, (place >= 0) & (pair < pairs)
        turns = mask & is_paired
        opposite = tl.where(is_first, column + distance, column - distance)
        partners = load_wide(heads[:, None] + opposite, turns)
        if norm is not None:
            partners = partners * scales * load_wide(norm + opposite, is_paired)
        cosines = rotations + position.to(tl.int64)[:, None] * (2 * pairs) + pair
        turned = partners * load_wide(cosines + pairs, turns)
        if backwards:
            turned = -turned
        values *= tl.load(cosines, turns, other=1.0)
        values = tl.where(is_first, values - turned, values + turned)
    return values


@kernel("positions", "slots", "rows")
def append_heads(
    out: tl.tensor,
    qkv: Rows,
    pages: KernelPages,
    positions: tl.tensor,
    slots: tl.tensor,
    rotations: tl.tensor,
    query_scales: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    value_norm: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    query_heads: tl.constexpr,
    kv_heads: tl.constexpr,
    key_to_value: tl.constexpr,
    value_padding: tl.constexpr,
    pairs: tl.constexpr,
    distance: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    width: tl.constexpr = pages.width
    tile, query_tiles = tl.program_id(0), tl.cdiv(rows * query_heads, tile_heads)
    column = tl.arange(0, tile_columns)
    if tile < query_tiles:
        row, head, live = _own_heads(tile, rows, query_heads, tile_heads)
        mask = live[:, None] & (column < width)[None, :]
        position = tl.load(positions + row, live, other=0)
        heads = qkv.data + row * qkv.stride + head * width
        queries = _rotated(
            heads, mask, position, rotations, query_norm, eps, width, pairs, distance
        )
        if query_scales is not None:
            queries *= tl.load(query_scales + position)[:, None]
        tl.store(cells(Rows(out, width), row * query_heads + head, column), queries, mask)
    else:
        row, head, live = _own_heads(tile - query_tiles, rows, kv_heads, tile_heads)
        mask = live[:, None] & (column < width)[None, :]
        position = tl.load(positions + row, live, other=0)
        slot = tl.load(slots + row, live, other=-1)
        heads = qkv.data + row * qkv.stride + (query_heads + head) * width
        starts = heads + key_to_value - head * value_padding
        in_value = mask & (column < width - value_padding)[None, :]
        values = _rotated(starts, in_value, position, None, value_norm, eps, width, 0, 0)
        keys = _rotated(heads, mask, position, rotations, key_norm, eps, width, pairs, distance)
        store_rows(pages, slot, head, 0, column, mask, keys, peaks_of(keys))
        store_rows(pages, slot, head, 1, column, mask, values, peaks_of(values))


@kernel("positions", "rows")
def turn_heads(
    out: tl.tensor,
    x: Rows,
    positions: tl.tensor,
    rotations: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    heads: tl.constexpr,
    width: tl.constexpr,
    pairs: tl.constexpr,
    distance: tl.constexpr,
    skipped: tl.constexpr,
    lag: tl.constexpr,
    backwards: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    row, head, live = _own_heads(tl.program_id(0), rows, heads, tile_heads)
    column = tl.arange(0, tile_columns)
    mask = live[:, None] & (column < width)[None, :]
    position = tl.maximum(tl.load(positions + row, live, other=0) - lag, 0)
    starts = x.data + row * x.stride + head * width
    turned = _rotated(
        starts, mask, position, rotations, norm, eps, width, pairs, distance, skipped, backwards
    )
    tl.store(cells(Rows(out, width), row * heads + head, column), turned, mask)


@kernel("positions", "slots", "rows")
def append_latents(
    out: tl.tensor,
    queries: Rows,
    absorbed: Rows,
    latent: Rows,
    pages: KernelPages,
    positions: tl.tensor,
    slots: tl.tensor,
    rotations: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    heads: tl.constexpr,
    query_width: tl.constexpr,
    rank: tl.constexpr,
    tile_heads: tl.constexpr,
    padded_rank: tl.constexpr,
    padded_rope: tl.constexpr,
) -> None:
    rope: tl.constexpr = pages.width - rank
    half: tl.constexpr = rope // 2
    tile, query_tiles = tl.program_id(0), tl.cdiv(rows * heads, tile_heads)
    column, rope_column = tl.arange(0, padded_rank), tl.arange(0, padded_rope)
    in_rank, in_rope = (column < rank)[None, :], (rope_column < rope)[None, :]
    if tile < query_tiles:
        row, head, live = _own_heads(tile, rows, heads, tile_heads)
        mask, rope_mask = live[:, None] & in_rank, live[:, None] & in_rope
        position = tl.load(positions + row, live, other=0)
        values = load_wide(cells(absorbed, row, column) + head[:, None] * rank, mask)
        rope_parts = queries.data + row * queries.stride + (head + 1) * query_width - rope
        turned = _rotated(rope_parts, rope_mask, position, rotations, None, eps, rope, half, half)
        targets = out + (row * heads + head)[:, None] * pages.width
        tl.store(targets + column[None, :], values, mask)
        tl.store(targets + rank + rope_column[None, :], turned, rope_mask)
    else:
        row, head, live = _own_heads(tile - query_tiles, rows, 1, tile_heads)
        mask, rope_mask = live[:, None] & in_rank, live[:, None] & in_rope
        position = tl.load(positions + row, live, other=0)
        slot = tl.load(slots + row, live, other=-1)
        starts = latent.data + row * latent.stride
        values = _rotated(starts, mask, position, None, norm, eps, rank, 0, 0)
        turned = _rotated(
            starts + rank, rope_mask, position, rotations, None, eps, rope, half, half
        )
        peaks = tl.maximum(peaks_of(values), peaks_of(turned))
        store_rows(pages, slot, 0, 0, column, mask, values, peaks)
        store_rows(pages, slot, 0, 0, rank + rope_column, rope_mask, turned, peaks)
