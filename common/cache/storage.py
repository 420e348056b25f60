"""The memory behind a rank's blocks and state slots."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from splitserve.common.base.dtypes import DTYPES
from splitserve.common.base.spans import Span
from splitserve.common.cache.layout import SCALE_BYTES, STAGING_BYTES, CacheLayout, PoolLayout
from splitserve.common.cache.pool import Copy
from splitserve.common.device.device import Device
from splitserve.kernels.ops import Pages

_STAGING_BUFFERS = 8  # on a CPU, those that are never used take no memory
_ALIGNMENT = 4096


@dataclass(frozen=True, slots=True)
class Pool:
    """Blocks of one layout, somewhere in a rank's memory."""

    layout: PoolLayout
    blocks: int
    memory: Tensor  # all the rank's bytes
    offset: int
    group: int = 0

    @property
    def stop(self) -> int:
        return self.offset + self.blocks * self.layout.block_bytes

    def bytes(self, heads: Span, layers: Span) -> Tensor:
        """[blocks, heads, layers * planes, page bytes]"""
        layout = self.layout
        shape = self.blocks, len(layout.heads), len(layout.layers) * layout.planes
        whole = self.memory[self.offset : self.stop].view(*shape, layout.page_bytes)
        planes = (layers * layout.planes).within(layout.layers * layout.planes)
        return whole[:, heads.within(layout.heads), planes]

    def pages(self, heads: Span, layers: Span) -> Pages:
        layout, raw, dtype = self.layout, self.bytes(heads, layers), DTYPES[self.layout.dtype]
        data = raw[..., : layout.element_bytes].view(getattr(torch, dtype.torch_name))
        scales = raw[..., -layout.page_entries * SCALE_BYTES :]
        return Pages(
            torch.unflatten(data, -1, (layout.page_entries, layout.width)),
            scales.view(torch.float32) if dtype.is_scaled else None,
            layout.tokens_per_entry,
            layout.block_size,
        )

    def pages_by_layer(self) -> list[Pages]:
        return [self.pages(self.layout.heads, layer) for layer in self.layout.layers.pieces(1)]


class Storage:
    """One allocation, so that a transport registers it once."""

    def __init__(
        self,
        layout: CacheLayout,
        blocks: list[int],
        device: Device | None = None,
        staging_bytes: int = 0,
    ) -> None:
        """`blocks` has the size of each group."""
        self.layout = layout
        self.device = device = device or Device()
        parts = [(g, *pair) for g, group in enumerate(layout) for pair in group.pools.items()]
        sizes = [_aligned(blocks[group] * pool.block_bytes) for group, _, pool in parts]
        *offsets, staging = itertools.accumulate(sizes, initial=0)
        self.is_given_back = False
        self.staging_bytes = size = staging_bytes or STAGING_BYTES
        self.memory = device.allocate(staging + _STAGING_BUFFERS * size)
        self.pools = {
            name: Pool(pool, blocks[group], self.memory, offset, group)
            for (group, name, pool), offset in zip(parts, offsets, strict=True)
        }
        self.staging_offsets = [staging + n * size for n in range(_STAGING_BUFFERS)]
        self._rows: list[list[Tensor]] = [[] for _ in layout]  # of each pool: [blocks, bytes]
        for pool in self.pools.values():
            if pool.stop > pool.offset:
                rows = self.memory[pool.offset : pool.stop].view(pool.blocks, -1)
                self._rows[pool.group].append(rows)
        self._host_rows: list[list[Tensor]] = []

    @classmethod
    def of_bytes(cls, size: int) -> "Storage":
        """Host memory that holds no cache, for the transports to move."""
        return cls([], [], staging_bytes=_aligned(size // _STAGING_BUFFERS + 1))

    def add_host_tier(self, blocks: list[int]) -> None:
        allocate = self.device.allocate_on_host
        self._host_rows = [
            [allocate(count * rows.shape[1]).view(count, -1) for rows in pools]
            for count, pools in zip(blocks, self._rows, strict=True)
        ]

    def copy(self, copies: list[Copy]) -> None:
        """In order, as one may overwrite what an earlier one has read."""
        for group, direction, source, target in copies:
            sources = self._host_rows if direction == "from_host" else self._rows
            targets = self._host_rows if direction == "to_host" else self._rows
            for origin, end in zip(sources[group], targets[group], strict=True):
                end[target].copy_(origin[source], non_blocking=True)

    def read(self, ranges: list[slice]) -> bytes:
        """Those bytes of the memory, end to end."""
        if not self.device.is_gpu:
            memory = self.memory.numpy().data
            return b"".join(memory[part] for part in ranges)
        with self.device.aside():
            gathered = self.device.download(torch.cat([self.memory[part] for part in ranges]))
        return gathered.numpy().tobytes()

    def write(self, ranges: list[slice], data: bytes) -> None:
        with self.device.aside():
            source = self.device.upload(np.frombuffer(bytearray(data), np.uint8))
            pieces = source.split_with_sizes([part.stop - part.start for part in ranges])
            for part, piece in zip(ranges, pieces, strict=True):
                self.memory[part] = piece


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT
