"""Attention's inner loop: a running softmax over a range of a sequence's positions.

A result so far is each query's largest score (in powers of two), the total of its weights, and its
weighted sum of values. Tiles start at multiples of their size, and a hidden position gets weight 0,
which changes no sum. So a query's result does not depend on the queries beside it.
"""

from typing import NamedTuple

import triton.language as tl

from splitserve.kernels.triton_ops.language import (
    INFINITY,
    device_function,
    dot,
    finite_rows,
    is_finite,
    nan_unless,
    tanh,
)
from splitserve.kernels.triton_ops.pages import KernelPages, decode, locate_rows

# Not -inf, whose difference from itself is NaN.
NO_PEAK = tl.constexpr(-1e30)


class Queries(NamedTuple):
    """A tile of the queries of one sequence and one KV head."""

    front: tl.tensor  # [queries, columns], the columns that values have too
    back: tl.tensor  # the rest, such as a latent's rotated part
    oldest: tl.tensor  # [queries], the positions that each may see
    newest: tl.tensor
    blocks: tl.tensor  # the sequence's block table
    head: tl.tensor
    scale: tl.tensor  # times log2(e)


class Geometry(NamedTuple):
    value_width: tl.constexpr
    value_plane: tl.constexpr
    window: tl.constexpr  # 0 for none
    chunked: tl.constexpr
    first_seen: tl.constexpr  # no query sees an earlier position
    squash: tl.constexpr  # if not 0, a score is the tanh of a product times this
    tile_keys: tl.constexpr
    one_row: tl.constexpr  # whether the queries are of one row, and so see the same positions


@device_function
def no_result(
    queries: tl.constexpr, columns: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return (
        tl.full([queries], NO_PEAK, tl.float32),
        tl.zeros([queries], tl.float32),
        tl.zeros([queries, columns], tl.float32),
    )


@device_function
def fold(
    peak: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    next_peak: tl.tensor,
    next_total: tl.tensor,
    next_sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Joins the results for two ranges. An empty one changes no bit of the other."""
    joint = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - joint), tl.exp2(next_peak - joint)
    return joint, total * old + next_total * new, sums * old[:, None] + next_sums * new[:, None]


@device_function
def attend_range(
    queries: Queries, pages: KernelPages, shape: Geometry, start: tl.tensor, stop: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    size: tl.constexpr = shape.tile_keys
    # Sums of this size leave no registers to hoist addresses into.
    crowded: tl.constexpr = queries.front.shape[0] * queries.front.shape[1] >= 64 * 512
    peak, total, sums = no_result(queries.front.shape[0], queries.front.shape[1])
    at = start // size * size
    if shape.one_row:
        for first in tl.range(at, stop, size, disable_licm=crowded):
            peak, total, sums = _step(
                queries, pages, shape, first, start, stop, peak, total, sums, True
            )
    else:
        # Only the tiles at the window's edge and on the diagonal need masks. They are few, so
        # their loops are not worth the shared memory of a pipeline.
        if shape.window or shape.first_seen:
            edge = tl.minimum(tl.cdiv(tl.max(queries.oldest), size) * size, stop)
            for first in tl.range(at, edge, size, num_stages=1):
                peak, total, sums = _step(
                    queries, pages, shape, first, start, stop, peak, total, sums, True
                )
            at = tl.maximum(at, tl.cdiv(edge, size) * size)
        diagonal = tl.maximum(at, tl.minimum(tl.min(queries.newest) + 1, stop) // size * size)
        for first in tl.range(at, diagonal, size, disable_licm=crowded):
            peak, total, sums = _step(
                queries, pages, shape, first, start, stop, peak, total, sums, False
            )
        for first in tl.range(diagonal, stop, size, num_stages=1):
            peak, total, sums = _step(
                queries, pages, shape, first, start, stop, peak, total, sums, True
            )
    # A fault fills the head with NaN, whether it came through a score or through a value.
    return peak, nan_unless(finite_rows(sums), total), sums


@device_function
def _load_columns(
    rows: tl.tensor, stored: tl.tensor, like: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    column = tl.arange(0, like.shape[1])[None, :]
    tile = tl.load(rows[:, None] + column, stored[:, None] & (column < width), other=0.0)
    return decode(tile, like.dtype)


@device_function
def _step(
    queries: Queries,
    pages: KernelPages,
    shape: Geometry,
    first: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    masked: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    position = tl.multiple_of(first, shape.tile_keys) + tl.arange(0, shape.tile_keys)
    stored = tl.full([shape.tile_keys], True, tl.int1)
    if masked:
        stored = (position >= start) & (position < stop)
    unsigned = position.to(tl.uint32)  # divides in fewer instructions
    block = tl.load(queries.blocks + unsigned // pages.block_size, stored, other=0)
    token = (unsigned % pages.block_size).to(tl.int32)

    rows, key_scales = locate_rows(pages, block, token, queries.head, 0)
    keys = _load_columns(rows, stored, queries.front, shape.value_width)
    scores = dot(queries.front, tl.trans(keys), None)  # [queries, keys]
    if pages.width > shape.value_width:
        back_width: tl.constexpr = pages.width - shape.value_width
        back = _load_columns(rows + shape.value_width, stored, queries.back, back_width)
        scores = dot(queries.back, tl.trans(back), scores)
    values, value_scales = keys, key_scales
    if shape.value_plane:
        rows, value_scales = locate_rows(pages, block, token, queries.head, shape.value_plane)
        values = _load_columns(rows, stored, queries.front, shape.value_width)

    # A hidden value is multiplied by 0, so one that is not finite would spoil the rows that may
    # not see it. A score can be hidden, so the value's scores take the fault.
    if pages.scales is not None:
        scores *= tl.load(pages.scales + key_scales, stored, other=0.0)[None, :]
        # Times `largest`, or the weights would underflow in float16.
        gains = tl.load(pages.scales + value_scales, stored, other=0.0) * pages.largest
        if masked and not shape.one_row:
            scores = nan_unless(is_finite(gains)[None, :], scores)
            gains = tl.where(is_finite(gains), gains, 0.0)
    elif masked and not shape.one_row:
        # A value that is also the key has already left its mark on the scores.
        sound = finite_rows(values)[None, :] if shape.value_plane else is_finite(scores)
        scores = nan_unless(sound, scores)
        values = tl.where(is_finite(values), values, tl.zeros_like(values))
    if shape.squash != 0:
        scores = tanh(scores * shape.squash)
    if masked:
        seen = stored[None, :]
        if not shape.one_row:
            seen &= position[None, :] <= queries.newest[:, None]
            if shape.window:
                seen &= position[None, :] >= queries.oldest[:, None]
        scores = tl.where(seen, scores, -INFINITY)

    new_peak = tl.maximum(peak, tl.max(scores, axis=1) * queries.scale)
    weights = tl.exp2(tl.fma(scores, queries.scale, -new_peak[:, None]))
    decay = tl.exp2(peak - new_peak)
    total = tl.fma(total, decay, tl.sum(weights, axis=1))
    if pages.scales is not None:
        weights *= gains[None, :]
    return new_peak, total, dot(weights.to(values.dtype), values, sums * decay[:, None])
