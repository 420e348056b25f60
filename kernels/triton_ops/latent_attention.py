"""Latent attention, with each sequence in the form that costs it less.

The absorbed form pays more for each pair of a query and a key. The expanded form first makes every
head's keys and values from the sequence's latents, which only a long chunk repays.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
import triton.language as tl
from torch import Tensor

from splitserve.kernels.ops import AttentionOptions, Batch, LatentWeights, Pages, planned
from splitserve.kernels.triton_ops.attention import AttentionOps
from splitserve.kernels.triton_ops.language import ceil_div, device_function, dot, kernel
from splitserve.kernels.triton_ops.matmul import MatmulOps, tile_arguments
from splitserve.kernels.triton_ops.paged_attention import AttentionCall, AttentionShape, Subset
from splitserve.kernels.triton_ops.pages import KernelPages, decode, kernel_pages, locate_slots
from splitserve.kernels.triton_ops.selection import Selection, select
from splitserve.kernels.triton_ops.tuning import dot_size

# Writing and reading the expanded keys is reckoned to take as long as computing them.
_EXPANSION_OVERHEAD = 2


@dataclass(frozen=True, slots=True)
class _Expansion:
    selection: Selection
    chunks: Subset  # over the expanded keys, as pages of one token
    rows: Tensor  # [rows, 1] bool: whether a row is one of theirs


class LatentAttentionOps(AttentionOps, MatmulOps):
    def latent_attention(
        self,
        absorbed: Tensor,
        queries: Tensor,
        pages: Pages,
        batch: Batch,
        scale: float,
        weights: LatentWeights,
        first_position: int = 0,
    ) -> Tensor:
        shape, options = (
            AttentionShape.of(absorbed, pages, weights.rank),
            AttentionOptions(first_position),
        )
        call = AttentionCall(absorbed, pages, Subset(batch), shape, scale, options)
        width, value_width = queries.shape[1] // shape.heads, weights.out_of_latent.outputs

        def absorbed_form(call: AttentionCall) -> Tensor:
            return self.head_linear(self.attend_paged(call), weights.out_of_latent)

        # In multiplications for one head: what a pair saves, and what a key costs.
        saving = shape.width + weights.rank - width - value_width
        cost = _EXPANSION_OVERHEAD * weights.rank * (weights.into_latent.inputs + value_width)
        can_pay = len(queries) * saving > cost and not batch.decode_only
        if self.is_invariant or not can_pay or value_width > width:
            return absorbed_form(call)

        token_bytes = shape.heads * 2 * width * self.activation_dtype.itemsize
        make = partial(_plan, call, token_bytes, saving, cost)
        plan = planned(batch.plans, (shape, saving, cost), make)
        others = absorbed_form(replace(call, subset=plan.selection.others))
        queries = _with_rotated_parts(queries, absorbed, weights)
        expanded = self._expand(pages, plan.selection, weights, width)
        shape = AttentionShape.of(queries, expanded, value_width)
        chunks = self._attend(AttentionCall(queries, expanded, plan.chunks, shape, scale, options))
        return chunks.where(plan.rows, others)

    def _expand(
        self, pages: Pages, selection: Selection, weights: LatentWeights, width: int
    ) -> Pages:
        keys, values, room = weights.into_latent, weights.out_of_latent, len(selection.slots)
        out = self._workspace(keys.count, 2, room, 1, width, dtype=self.activation_dtype)
        wide = max(out.itemsize, pages.data.itemsize, keys.data.itemsize) > 2
        tile = self._gpu.matmul_tile(128, wide, invariant=False)
        for plane, stack, outputs in [(0, keys, keys.inputs), (1, values, values.outputs)]:
            across = stack.count * ceil_div(outputs, tile.n)
            down = min(ceil_div(room, tile.m), ceil_div(4 * self._gpu.processors, across))
            rotated = width - keys.inputs if plane == 0 else 0
            self._launch(
                expand_latents,
                (stack.count, ceil_div(outputs, tile.n), down),
                out=out[:, plane],
                head_stride=out.stride(0),
                pages=kernel_pages(pages, self._gpu),
                slots=selection.slots,
                used=selection.key_starts[-1:],
                stack=stack.data,
                rank=weights.rank,
                outputs=outputs,
                width=width,
                rotated_columns=dot_size(rotated) if rotated else 0,
                transposed=plane == 0,
                **tile_arguments(tile),
            )
        return Pages(out.permute(2, 0, 1, 3, 4))


def _plan(call: AttentionCall, token_bytes: int, saving: int, cost: int) -> _Expansion:
    def pays(rows: Tensor, keys: Tensor) -> Tensor:
        return (rows * keys - rows * rows // 2) * saving > keys * cost

    batch = call.subset.batch
    selection = select(call, token_bytes, len(batch.table_starts), pays)
    count = partial(torch.arange, dtype=torch.int32, device=selection.slots.device)
    blocks = count(len(selection.slots))
    packed = replace(batch, table_starts=selection.key_starts[:-1], block_table=blocks, plans={})
    owners = torch.searchsorted(batch.row_starts[1:], count(len(batch.positions)), right=True)
    rows = selection.taken.index_select(0, owners.clamp(max=len(selection.taken) - 1))
    return _Expansion(
        selection, Subset(packed, selection.taken.int(), all_long=True), rows[:, None]
    )


def _with_rotated_parts(queries: Tensor, absorbed: Tensor, weights: LatentWeights) -> Tensor:
    heads, unrotated = weights.into_latent.count, weights.into_latent.inputs
    plain, turned = (torch.unflatten(x, 1, (heads, -1)) for x in (queries, absorbed))
    return torch.cat([plain[..., :unrotated], turned[..., weights.rank :]], dim=2).flatten(1)


@device_function
def _latent_columns(
    rows: tl.tensor, live: tl.tensor, column: tl.tensor, stop: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    mask = live[:, None] & (column < stop)[None, :]
    return decode(tl.load(rows[:, None] + column[None, :], mask, other=0.0), dtype)


@kernel("used")
def expand_latents(
    out: tl.tensor,
    head_stride: tl.tensor,
    pages: KernelPages,
    slots: tl.tensor,
    used: tl.tensor,
    stack: tl.tensor,
    rank: tl.constexpr,
    outputs: tl.constexpr,
    width: tl.constexpr,
    rotated_columns: tl.constexpr,
    transposed: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
) -> None:
    """Multiplies cached latents by each head's matrix, and appends their rotated part if asked.

    A `transposed` stack is [heads, rank, outputs].
    """
    dtype: tl.constexpr = out.dtype.element_ty
    head, stop = tl.program_id(0).to(tl.int64), tl.load(used)
    output = tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs)
    in_outputs, matrix = (output < outputs)[None, :], stack + head * rank * outputs
    for first in range(tl.program_id(2) * tile_rows, stop, tl.num_programs(2) * tile_rows):
        token = first + tl.arange(0, tile_rows)
        live = token < stop
        rows, scale_offsets = locate_slots(pages, tl.load(slots + token, live, other=0), 0, 0)
        sums = tl.zeros([tile_rows, tile_outputs], tl.float32)
        for start in range(0, rank, tile_inputs):
            column = start + tl.arange(0, tile_inputs)
            inner, in_rank = column[:, None], (column < rank)[:, None]
            at = inner * outputs + output[None, :] if transposed else output[None, :] * rank + inner
            weights = tl.load(matrix + at, in_rank & in_outputs, other=0.0)
            sums = dot(_latent_columns(rows, live, column, rank, dtype), weights, sums)
        gains = tl.full([tile_rows, 1], 1.0, tl.float32)
        if pages.scales is not None:
            gains = tl.load(pages.scales + scale_offsets, live, other=0.0)[:, None]
        targets = out + head * head_stride + token[:, None] * width
        tl.store(targets + output[None, :], sums * gains, live[:, None] & in_outputs)
        if rotated_columns:  # noqa: SIM102 (decided at compile time)
            if tl.program_id(1) == 0:
                extra = tl.arange(0, rotated_columns)
                turned = _latent_columns(rows, live, rank + extra, pages.width, tl.float32)
                mask = live[:, None] & (outputs + extra < width)[None, :]
                tl.store(targets + outputs + extra[None, :], turned * gains, mask)
