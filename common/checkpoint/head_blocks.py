"""FP8 keys and values whose blocks of scales run on from each head's key into its value.

MiMo-V2-Flash was quantised as one matrix for each rank, and then saved as three. Where a rank had
one KV head, the block that ends its key also begins its value. `k_proj` holds that block's scales.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from splitserve.common.base.spans import Cut
from splitserve.common.checkpoint.weight_formats.base import StoredModule, WeightFormat
from splitserve.common.checkpoint.weight_formats.grids import ALL, Grid
from splitserve.common.checkpoint.weight_formats.schemes import Scheme, SchemeFormat


class HeadRows(NamedTuple):
    heads: int
    key_dim: int
    value_dim: int


@dataclass(frozen=True, slots=True, kw_only=True)
class _HeadBlocks(Grid):
    """The scales of either module."""

    keys: StoredModule
    values: StoredModule
    rows: HeadRows

    @classmethod
    def like(cls, grid: Grid, keys: StoredModule, values: StoredModule, rows: HeadRows) -> Self:
        block = grid.height, grid.width
        return cls(grid.tensor, grid.dtypes, *block, keys=keys, values=values, rows=rows)

    def read(self, module: StoredModule, outputs: Cut, inputs: Cut) -> Tensor:
        (heads, key_dim, value_dim), columns = self.rows, inputs.covering(self.width)
        in_key, in_both = (-(-dim // self.height) for dim in (key_dim, key_dim + value_dim))
        parts = [
            owner.read(self.tensor, [heads * blocks, columns], self.dtypes).float()
            for owner, blocks in ((self.keys, in_key), (self.values, in_both - in_key))
        ]
        # [heads, the blocks of a key and its value, columns]
        scales = torch.cat([torch.unflatten(part, 0, (heads, -1)) for part in parts], dim=1)
        first, dim = (0, key_dim) if module.name == self.keys.name else (key_dim, value_dim)
        rows = torch.arange(outputs.span.start, outputs.span.stop)
        return scales[rows // dim, (first + rows % dim) // self.height]


def scheme_by_head(
    weight_format: WeightFormat, keys: StoredModule, values: StoredModule, rows: HeadRows
) -> Scheme | None:
    """If they are stored so. Only the keys show it, by more scales than plain blocks need."""
    for scheme in weight_format.schemes if isinstance(weight_format, SchemeFormat) else ():
        grid = scheme.scales
        by_head = rows.heads * -(-rows.key_dim // grid.height)
        plain = -(-rows.heads * rows.key_dim // grid.height)
        stored = (keys.shape(grid.tensor) or [])[:1]
        if grid.height < ALL and stored == [by_head] != [plain]:
            return replace(scheme, scales=_HeadBlocks.like(grid, keys, values, rows))
    return None
