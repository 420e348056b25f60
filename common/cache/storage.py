"""The memory behind a pool of blocks."""

import torch

from splitserve.common.cache.layout import KvLayout
from splitserve.kernels.host_memory import map_bytes


class KvStorage:
    """One allocation, so that a transport registers it once."""

    def __init__(self, layout: KvLayout, blocks: int) -> None:
        self.layout = layout
        self.blocks = blocks
        self.memory = map_bytes(blocks * layout.block_bytes)
        typed = self.memory.view(getattr(torch, layout.dtype)).view(blocks, *layout.block_shape)
        self.pages = list(typed.unbind(2))  # per layer: [blocks, heads, 2, block_size, head_dim]
