"""Tile shapes for each architecture.

They were chosen from the compiler's reports of shared memory and registers, not from timings.
"""

from dataclasses import dataclass, replace

import torch

from splitserve.kernels.ops import UnsupportedError
from splitserve.kernels.triton_ops.language import ceil_div, power_of_two

_WIDEST_HEAD, _WIDEST_LATENT = 256, 576
FEW_ROWS = 4
_MOST_FOLDS, _MOST_FOLDED_ROWS = 4, 32  # tensor cores do `folds` times the work


@dataclass(frozen=True, slots=True)
class Tile:
    """For attention, `m` counts queries and `n` keys.

    For a recurrence, `m` counts a chunk's rows and `n` the columns of a state in one program.
    """

    m: int
    n: int
    warps: int
    stages: int
    k: int = 64
    registers: int | None = None  # a thread's most, where the assembler would rather spill


@dataclass(frozen=True, slots=True)
class Tiles:
    """A dict gives the tile for sizes up to each key, and its last tile for any larger size.

    Attention finds keys through the block table, and that lookup takes half of the stages: 3 keep
    one tile of keys in flight, and 5 keep two. Triton shares a tile among warps by its keys only if
    it has more keys than queries. Otherwise a warp needs 16 queries, or it repeats another's work.
    """

    prefill: dict[int, Tile]  # by the width of a head
    decode: dict[int, Tile]
    latent_prefill: dict[int, Tile]  # by the queries that share a key
    latent_decode: dict[int, Tile]
    wide_heads: tuple[Tile, Tile]  # for keys and values of over 256 each: many rows, and a few
    expanded_prefill: Tile  # for keys of 192 and values of 128, which latents expand to
    invariant_attention: dict[int, Tile]  # by the width of a head or latent
    matmul: dict[int, Tile]  # by the rows that meet one matrix
    quantised: dict[int, Tile]  # likewise. Every tile has the same kind of instruction
    scan: dict[int, Tile]  # by the floats in a head's state
    byte_latents: Tile | None  # where widening 8-bit latents leaves too few registers
    delta: Tile = Tile(64, 32, 4, 2)
    indexer: Tile = Tile(64, 64, 4, 3)  # heads by entries, as is the next
    sparse: Tile = Tile(16, 32, 8, 2)
    # For 32-bit operands, which need several times the room. None keeps the tiles above.
    wide_attention: Tile | None = Tile(16, 16, 4, 1)
    wide_matmul: Tile | None = Tile(32, 32, 4, 3, k=32)
    wide_quantised: Tile | None = Tile(16, 32, 4, 2)
    wide_scan: Tile | None = Tile(16, 0, 8, 1)
    wide_delta: Tile | None = Tile(16, 32, 4, 1)
    fits_wide_latents: bool = True


_AMPERE = Tiles(
    prefill={64: Tile(128, 64, 8, 5), 128: Tile(128, 32, 8, 5), 256: Tile(32, 64, 8, 3)},
    decode={128: Tile(32, 64, 4, 5), 256: Tile(16, 32, 4, 5)},
    latent_prefill={32: Tile(32, 64, 8, 3)},
    latent_decode={16: Tile(16, 32, 4, 5), 32: Tile(32, 64, 8, 3)},
    wide_heads=(Tile(32, 32, 8, 3), Tile(16, 32, 4, 5)),
    expanded_prefill=Tile(128, 32, 8, 3),
    invariant_attention={256: Tile(32, 64, 8, 3), 576: Tile(16, 64, 8, 3)},
    matmul={
        16: Tile(16, 64, 4, 4, k=128),
        32: Tile(32, 64, 4, 4, k=128),
        64: Tile(64, 64, 4, 5),
        128: Tile(64, 128, 4, 4),
        256: Tile(128, 128, 8, 4),
    },
    quantised={
        16: Tile(16, 64, 4, 5),
        32: Tile(32, 64, 4, 4),
        256: Tile(64, 64, 4, 3),
        512: Tile(64, 128, 8, 3),
    },
    scan={8192: Tile(64, 0, 8, 2), 16384: Tile(16, 0, 8, 2)},
    byte_latents=Tile(16, 32, 8, 5),
)
_HOPPER = replace(
    _AMPERE,
    prefill={128: Tile(128, 128, 8, 3), 256: Tile(128, 32, 8, 5)},
    latent_prefill={63: Tile(32, 64, 8, 5), 64: Tile(64, 32, 8, 5)},
    latent_decode={16: Tile(16, 32, 4, 5), 32: Tile(32, 64, 8, 5), 64: Tile(64, 32, 8, 5)},
    wide_heads=(Tile(32, 64, 8, 3), Tile(16, 32, 4, 5)),
    expanded_prefill=Tile(128, 64, 8, 5),
    invariant_attention={128: Tile(64, 32, 4, 5), 576: Tile(16, 64, 8, 3)},
    matmul={
        16: Tile(16, 64, 4, 4, k=128),
        32: Tile(32, 64, 4, 4, k=128),
        64: Tile(64, 64, 4, 6),
        256: Tile(128, 128, 8, 4),
        512: Tile(128, 256, 8, 4),
    },
    quantised=_AMPERE.quantised | {256: Tile(64, 64, 4, 4), 512: Tile(128, 128, 8, 4)},
    byte_latents=None,
)
_BLACKWELL = replace(
    _HOPPER,
    prefill={128: Tile(128, 64, 8, 5), 256: Tile(128, 32, 8, 5)},
    quantised=_HOPPER.quantised | {16: replace(_HOPPER.quantised[16], registers=255)},
)
# For any other card. The A10, L4 and L40S give a program 99 KiB of shared memory.
_SMALL = replace(
    _AMPERE,
    latent_prefill={16: Tile(16, 64, 8, 3)},
    latent_decode={16: Tile(16, 32, 4, 5)},
    wide_heads=(Tile(16, 32, 8, 3), Tile(16, 32, 8, 3)),
    matmul=_AMPERE.matmul | {256: Tile(128, 128, 8, 3)},
    fits_wide_latents=False,
)
_TILES = {80: _AMPERE, 90: _HOPPER, 100: _BLACKWELL, 103: _BLACKWELL}


@dataclass(frozen=True, slots=True)
class GpuSpec:
    capability: int
    processors: int
    tiles: Tiles

    @staticmethod
    def with_capability(capability: int, processors: int) -> "GpuSpec":
        return GpuSpec(capability, processors, _TILES.get(capability, _SMALL))

    def wide_attention_tile(self, width: int, itemsizes: tuple[int, int]) -> Tile | None:
        """If queries and pages of those sizes leave no room for the usual tiles."""
        is_float32 = max(itemsizes) > 2
        if is_float32 and width >= _WIDEST_LATENT and not self.tiles.fits_wide_latents:
            raise UnsupportedError(
                f"sm_{self.capability} lacks the shared memory for float32 latents of {width}. "
                "Use a 16-bit --dtype, and a --kv-dtype that is no wider."
            )
        return self.tiles.wide_attention if is_float32 or width > _WIDEST_LATENT else None

    @property
    def converts_e4m3(self) -> bool:
        return self.capability >= 89

    def attention_tiles(
        self,
        widths: tuple[int, int],  # of keys and values
        planes: int,
        group: int,
        itemsizes: tuple[int, int],  # of the queries and the pages
        invariant: bool,
        decode_only: bool,
    ) -> tuple[Tile, Tile]:
        """For sequences of many rows, and for those of a few."""
        tiles, (width, value_width) = self.tiles, widths
        if wide := self.wide_attention_tile(width, itemsizes):
            return wide, wide
        if width > _WIDEST_HEAD and planes > 1:
            many, few = (_SMALL if invariant or min(itemsizes) == 1 else tiles).wide_heads
            return few if invariant else many, few
        if invariant:
            tile = _look_up(tiles.invariant_attention, width)
            return tile, tile
        if width > _WIDEST_HEAD and min(itemsizes) == 1 and tiles.byte_latents:
            return tiles.byte_latents, tiles.byte_latents
        if width > _WIDEST_HEAD:
            return _look_up(tiles.latent_prefill, group), _look_up(tiles.latent_decode, group)
        prefill, decode = _look_up(tiles.prefill, width), _look_up(tiles.decode, width)
        if value_width <= 128 < width <= 192:
            prefill = tiles.expanded_prefill
        if min(itemsizes) == 1:  # the keys then pass through registers, to be widened
            prefill = replace(prefill, n=min(prefill.n, 64))
        return prefill, replace(decode, m=min(decode.m, dot_size(group))) if decode_only else decode

    def scan_tile(self, floats: int, wide: bool) -> Tile:
        return (wide and self.tiles.wide_scan) or _look_up(self.tiles.scan, floats)

    def delta_tile(self, wide: bool) -> Tile:
        return (wide and self.tiles.wide_delta) or self.tiles.delta

    def matmul_tile(self, rows: int, wide: bool, invariant: bool) -> Tile:
        if wide and self.tiles.wide_matmul:
            return self.tiles.wide_matmul
        # From 64 rows up, every tile has the same `k` and the same kind of instruction.
        return _look_up(self.tiles.matmul, max(rows, 64) if invariant else rows)

    def quantised_tile(self, rows: int, wide: bool) -> Tile:
        return (wide and self.tiles.wide_quantised) or _look_up(self.tiles.quantised, rows)

    def folded(self, tile: Tile, rows: int, outputs: int, steps: int) -> tuple[Tile, int]:
        """A tile of fewer outputs, and how many of its `steps` along the inputs it takes at once.

        That makes enough programs to fill the card, with no second kernel to add up their sums.
        """
        folds, least_rows = 1, FEW_ROWS if rows <= FEW_ROWS else tile.m
        while (
            folds < _MOST_FOLDS
            and 2 * folds * least_rows <= _MOST_FOLDED_ROWS
            and steps % (2 * folds) == 0
            and folds * ceil_div(outputs, tile.n) < 2 * self.processors
        ):
            folds *= 2
        return replace(tile, m=max(least_rows, tile.m // folds), n=tile.n // folds), folds


def gpu_of(device: torch.device) -> GpuSpec:
    if device.type != "cuda":
        # The interpreter runs one program at a time, and is quickest with a few large ones.
        tiles = replace(_HOPPER, wide_attention=None, wide_matmul=None, wide_scan=None)
        return GpuSpec(90, 2, replace(tiles, wide_quantised=None, wide_delta=None))
    if not torch.cuda.is_available():  # then the tensors are fake, and any card will do
        return GpuSpec.with_capability(90, 132)
    card = torch.cuda.get_device_properties(device)
    return GpuSpec.with_capability(10 * card.major + card.minor, card.multi_processor_count)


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


def dot_size(size: int) -> int:
    """Padded for tensor cores."""
    return max(power_of_two(size), 16)


def _look_up(table: dict[int, Tile], size: int) -> Tile:
    return table[min((limit for limit in table if size <= limit), default=max(table))]
