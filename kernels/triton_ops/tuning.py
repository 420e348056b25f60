"""Tile shapes for each architecture.

They were chosen from the compiler's reports of shared memory and registers, not from timings.
"""

from dataclasses import dataclass, field, replace

import torch

from splitserve.kernels.triton_ops.language import ceil_div, power_of_two


@dataclass(frozen=True, slots=True)
class Tile:
    """For attention, `m` counts queries and `n` keys."""

    m: int
    n: int
    warps: int
    stages: int
    k: int = 64


@dataclass(frozen=True, slots=True)
class Tiles:
    """A dict gives the tile for sizes up to each key, and its last tile for any larger size."""

    # By the width of a value. Keys are found through the block table, and that lookup takes half
    # of the stages: 3 keep one tile of keys in flight, and 5 keep two.
    prefill: dict[int, Tile]
    decode: dict[int, Tile]
    invariant_attention: dict[int, Tile]
    # By the rows that meet one matrix.
    matmul: dict[int, Tile]
    # By the floats in a head's state; `m` counts a chunk's rows.
    scan: dict[int, Tile] = field(
        default_factory=lambda: {8192: Tile(64, 0, 8, 2), 16384: Tile(32, 0, 8, 2)}
    )
    # For 32-bit operands, which need several times the room. None keeps the tiles above.
    wide_attention: Tile | None = Tile(16, 16, 4, 1)
    wide_matmul: Tile | None = Tile(32, 32, 4, 3, k=32)


_AMPERE = Tiles(
    prefill={
        64: Tile(128, 64, 4, 3),
        128: Tile(128, 64, 8, 3),
        256: Tile(64, 32, 8, 3),
        512: Tile(32, 32, 8, 3),
    },
    decode={128: Tile(64, 64, 4, 5), 256: Tile(32, 32, 4, 5), 512: Tile(32, 32, 8, 5)},
    invariant_attention={128: Tile(64, 32, 4, 3), 256: Tile(16, 32, 4, 3), 512: Tile(16, 32, 8, 3)},
    matmul={
        16: Tile(16, 64, 4, 4, k=128),
        32: Tile(32, 64, 4, 4, k=128),
        64: Tile(64, 64, 4, 5),
        256: Tile(64, 128, 4, 4),
        512: Tile(128, 128, 8, 3),
    },
)
_HOPPER = Tiles(
    prefill={
        64: Tile(128, 64, 4, 3),
        128: Tile(128, 64, 8, 5),
        256: Tile(64, 32, 8, 3),
        512: Tile(64, 32, 8, 3),
    },
    decode={128: Tile(64, 64, 4, 5), 256: Tile(32, 32, 4, 5), 512: Tile(64, 32, 8, 5)},
    invariant_attention={128: Tile(64, 32, 4, 3), 256: Tile(16, 32, 4, 3), 512: Tile(16, 32, 8, 3)},
    matmul={
        16: Tile(16, 64, 4, 4, k=128),
        32: Tile(32, 64, 4, 4, k=128),
        64: Tile(64, 64, 4, 6),
        256: Tile(128, 128, 8, 4),
        512: Tile(128, 256, 8, 4),
    },
)
_BLACKWELL = replace(_HOPPER)
# Cards with 99 KiB of shared memory for a program, such as the A10, L4 and L40S.
_SMALL = replace(
    _AMPERE,
    prefill={128: Tile(64, 64, 4, 3), 256: Tile(32, 32, 4, 3), 512: Tile(16, 32, 8, 3)},
    decode={128: Tile(32, 64, 4, 3), 256: Tile(16, 32, 4, 3), 512: Tile(16, 32, 8, 3)},
)
_TILES = {80: _AMPERE, 90: _HOPPER, 100: _BLACKWELL, 103: _BLACKWELL}
_WIDEST_TILED_PAGE = 576


@dataclass(frozen=True, slots=True)
class Gpu:
    capability: int
    processors: int
    tiles: Tiles

    @staticmethod
    def with_capability(capability: int, processors: int) -> "Gpu":
        return Gpu(capability, processors, _TILES.get(capability, _SMALL))

    @property
    def converts_e4m3(self) -> bool:
        return self.capability >= 89

    def attention_tile(
        self, table: dict[int, Tile], width: int, value_width: int, itemsize: int
    ) -> Tile:
        if self.tiles.wide_attention and (itemsize > 2 or width > _WIDEST_TILED_PAGE):
            return self.tiles.wide_attention
        return _look_up(table, value_width)

    def scan_tile(self, floats: int, wide: bool) -> Tile:
        return Tile(16, 0, 8, 1) if wide else _look_up(self.tiles.scan, floats)

    def matmul_tile(self, rows: int, wide: bool, invariant: bool) -> Tile:
        if wide and self.tiles.wide_matmul:
            return self.tiles.wide_matmul
        # From 64 rows up, every tile has the same `k` and the same kind of instruction.
        return _look_up(self.tiles.matmul, max(rows, 64) if invariant else rows)


def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        # The interpreter runs one program at a time, and is quickest with a few large ones.
        return Gpu(90, 2, replace(_HOPPER, wide_attention=None, wide_matmul=None))
    if not torch.cuda.is_available():  # then the tensors are fake, and any card will do
        return Gpu.with_capability(90, 132)
    card = torch.cuda.get_device_properties(device)
    return Gpu.with_capability(10 * card.major + card.minor, card.multi_processor_count)


@dataclass(frozen=True, slots=True)
class RowTile:
    """For a kernel that is bound by memory. It depends on the width alone, never on the batch."""

    rows: int
    columns: int
    warps: int

    @staticmethod
    def whole(width: int) -> "RowTile":
        columns = power_of_two(width)
        return RowTile(max(1, 1024 // columns), columns, min(max(4, columns // 512), 16))

    @staticmethod
    def split(width: int) -> "RowTile":
        return RowTile.whole(min(width, 1024))

    def grid(self, rows: int, width: int) -> tuple[int, int]:
        return ceil_div(rows, self.rows), ceil_div(width, self.columns)


def _look_up(table: dict[int, Tile], size: int) -> Tile:
    return table[min((limit for limit in table if size <= limit), default=max(table))]
