"""One rank's part of reading and writing cache files.

After its header, a file has each pool as one rank with the whole model would hold it, in blocks of
a segment's size, or of a window's if that is less. Each pool is followed by a checksum for every
layer of every head of every block, so a rank of any layout can read and check just its own.

The disk's threads touch only buffers of their own. A read that hangs can therefore be given up.
"""

import asyncio
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from splitserve.common.base.spans import Span
from splitserve.common.base.tasks import to_the_end, together
from splitserve.common.cache.extent import Extent
from splitserve.common.cache.layout import STAGING_BYTES, CacheLayout, PoolLayout, blocks_for
from splitserve.common.cache.storage import Pool, Storage
from splitserve.common.disk.folder import HEADER
from splitserve.common.disk.names import SEGMENT_TOKENS, CacheFile
from splitserve.kernels.ops import Ops

_CHECKSUM = np.dtype("<u8")
_READS_AT_ONCE = 3
_TILE_SECONDS = 3
CORRUPT, TOO_SLOW = "it does not match its checksums", "it is too slow"

Bytes = NDArray[np.uint8]


class FileMapping(msgspec.Struct, frozen=True):
    """A file, and by group the worker's blocks for all or a part of what it holds."""

    file: CacheFile
    extents: list[Extent]


class FilePool(NamedTuple):
    name: str
    group: int
    layout: PoolLayout
    blocks: int
    offset: int

    @property
    def checksums(self) -> int:
        return self.offset + self.blocks * self.layout.block_bytes

    @property
    def stop(self) -> int:
        cells = self.blocks * len(self.layout.heads) * len(self.layout.layers)
        return self.checksums + cells * _CHECKSUM.itemsize


def problem_of(error: OSError) -> str:
    return error.strerror or str(error) or TOO_SLOW


def whole_layout(layouts: list[CacheLayout]) -> list[dict[str, PoolLayout]]:
    """By group. A drafter's pools are left out, as no output depends on them."""
    return [
        {
            name: replace(
                pool,
                layers=Span(0, max(part.pools[name].layers.stop for part in parts)),
                heads=Span(0, max(part.pools[name].heads.stop for part in parts)),
                block_size=SEGMENT_TOKENS if parts[0].retention.paged else 1,
            )
            for name, pool in parts[0].pools.items()
            if name not in parts[0].deferred
        }
        for parts in zip(*layouts, strict=True)
    ]


def pools_in(file: CacheFile, whole: list[dict[str, PoolLayout]]) -> list[FilePool]:
    pools: list[FilePool] = []
    for group, span in enumerate(file.spans):
        for name, layout in whole[group].items():
            # A narrow window can be large for each token: 215 kB in DeepSeek-V4-Flash.
            if group and 0 < len(span) < layout.block_size:
                layout = replace(layout, block_size=len(span))
            blocks, offset = blocks_for(len(span), layout.block_size), size_of(pools)
            pools.append(FilePool(name, group, layout, blocks, offset))
    return pools


def size_of(pools: list[FilePool]) -> int:
    return pools[-1].stop if pools else len(HEADER)


class _Tile(NamedTuple):
    """Some heads of one block of a file's pool, with this rank's layers."""

    file: str
    pool: FilePool
    block: int
    layout: PoolLayout
    first: int  # the position of the block's first token
    tokens: Span  # that are to be copied
    blocks: list[int]  # the worker's, for those

    def rows(self, data: Bytes) -> Iterator[tuple[Bytes, int, int]]:
        """Each head's layers, their number among the pool's, and where they lie in the file."""
        whole, own = self.pool.layout, self.layout
        cells = data.reshape(len(own.heads), len(own.layers), own.layer_bytes)
        for head, row in zip(own.heads, cells, strict=True):
            cell = (self.block * len(whole.heads) + head) * len(whole.layers) + own.layers.start
            yield row, cell, self.pool.offset + cell * own.layer_bytes

    def checksums(self, row: Bytes, cell: int) -> tuple[bytes, int]:
        """And their offset. They are seeded, so pages of another file or place do not pass."""
        seed = xxhash.xxh3_64_intdigest(f"{self.file} {self.pool.name}".encode()) >> 1
        sums = [xxhash.xxh3_64_intdigest(one, seed + n) for n, one in enumerate(row, cell)]
        return np.array(sums, _CHECKSUM).tobytes(), self.pool.checksums + cell * _CHECKSUM.itemsize


class DiskPages:
    def __init__(
        self, folder: Path, layouts: list[CacheLayout], rank: int, storage: Storage, ops: Ops
    ) -> None:
        self._folder = folder
        self._whole = whole_layout(layouts)
        self._storage = storage
        self._ops = ops
        earlier = [pair for layout in layouts[:rank] for g in layout for pair in g.pools.items()]
        # Of the ranks that replicate a head, only the first writes it.
        self._replicated = {n for n, pool in storage.pools.items() if (n, pool.layout) in earlier}
        self._readers = ThreadPoolExecutor(_READS_AT_ONCE, "disk-read")
        self._writer = ThreadPoolExecutor(1, "disk-write")
        self._captured: list[tuple[_Tile, Bytes]] = []

    async def read(self, mappings: list[FileMapping]) -> dict[str, str]:
        """Returns what is wrong with any file. However it ends, no more can land in the cache."""
        tiles = (tile for mapping in mappings for tile in self._tiles(mapping))
        problems: dict[str, str] = {}

        async def take_tiles() -> None:
            for tile in tiles:
                try:
                    async with asyncio.timeout(_TILE_SECONDS):
                        data = await asyncio.wrap_future(self._readers.submit(self._read, tile))
                except OSError as error:  # which a timeout is too
                    problems[tile.file] = problem_of(error)
                if problems:
                    return
                await to_the_end(asyncio.to_thread(self._copy, tile, data, is_out=False))

        await together(take_tiles() for _ in range(_READS_AT_ONCE))
        return problems

    async def capture(self, mapping: FileMapping) -> None:
        """Copies it out of the cache, so that no block is held while `write` waits for the disk."""

        def copy(tile: _Tile) -> tuple[_Tile, Bytes]:
            return tile, self._copy(tile, np.zeros(tile.layout.block_bytes, np.uint8), is_out=True)

        own = (tile for tile in self._tiles(mapping) if tile.pool.name not in self._replicated)
        self._captured = await to_the_end(asyncio.to_thread(list, map(copy, own)))

    async def write(self, unfinished: str) -> str:
        """What was last captured. Returns why it could not."""
        captured, self._captured = self._captured, []
        try:
            await asyncio.wrap_future(self._writer.submit(self._write, unfinished, captured))
        except OSError as error:
            return problem_of(error)
        return ""

    def _tiles(self, mapping: FileMapping) -> Iterator[_Tile]:
        for pool in pools_in(mapping.file, self._whole):
            own, size = self._storage.pools[pool.name].layout, pool.layout.block_size
            if not own.block_bytes:
                continue
            layout, extent = replace(own, block_size=size), mapping.extents[pool.group]
            fit = max(1, STAGING_BYTES // (len(layout.layers) * layout.layer_bytes))
            for block, part in enumerate(mapping.file.spans[pool.group].pieces(size)):
                for heads in layout.heads.pieces(fit) if (tokens := part & extent.tokens) else ():
                    where = part.start, tokens, extent.cut(tokens, own.block_size)
                    yield _Tile(
                        mapping.file.name, pool, block, replace(layout, heads=heads), *where
                    )

    def _copy(self, tile: _Tile, data: Bytes, is_out: bool) -> Bytes:
        device, layout, pool = (
            self._storage.device,
            tile.layout,
            self._storage.pools[tile.pool.name],
        )
        in_tile = (layout.entry_ends(tile.tokens) - tile.first) // layout.tokens_per_entry
        in_pool = pool.layout.slots(tile.blocks, tile.tokens)
        with device.aside():
            staged = Pool(layout, 1, device.upload(data), 0)
            ours = pool.pages(layout.heads, layout.layers), device.upload(in_pool)
            theirs = staged.pages(layout.heads, layout.layers), device.upload(in_tile)
            self._ops.copy_tokens(*((*ours, *theirs) if is_out else (*theirs, *ours)))
            if is_out and device.is_gpu:
                data = device.download(staged.memory).numpy()
        return data

    def _read(self, tile: _Tile) -> Bytes:
        data = np.empty(tile.layout.block_bytes, np.uint8)
        with (self._folder / tile.file).open("rb", buffering=0) as file:
            is_intact = os.pread(file.fileno(), len(HEADER), 0) == HEADER
            for row, cell, offset in tile.rows(data):
                is_intact &= os.preadv(file.fileno(), [row.data], offset) == row.nbytes
                expected, offset = tile.checksums(row, cell)
                if not is_intact or os.pread(file.fileno(), len(expected), offset) != expected:
                    raise OSError(CORRUPT)
        return data

    def _write(self, unfinished: str, captured: list[tuple[_Tile, Bytes]]) -> None:
        with (self._folder / unfinished).open("r+b") as file:
            for tile, data in captured:
                for row, cell, offset in tile.rows(data):
                    for part, at in (row.data, offset), tile.checksums(row, cell):
                        file.seek(at)
                        file.write(part)
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "linux":
                # The next file then reuses this memory, which is far cheaper than new pages.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
