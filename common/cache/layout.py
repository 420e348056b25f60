"""Which part of a model's state a pool holds, and where each byte of it lies."""

from dataclasses import dataclass

from splitserve.common.dtypes import DTYPES
from splitserve.common.models.spec import ModelSpec
from splitserve.common.parallel.topology import Partition
from splitserve.common.spans import Span

SCALE_BYTES = 4


@dataclass(frozen=True, slots=True)
class PoolLayout:
    """An array of pages, [block][head][layer][plane]. The planes are keys and values.

    With a head's layers side by side, a block, or any heads of it, is one read. A page is
    [token][width], followed in a scaled dtype by one scale for each token.
    """

    layers: Span
    heads: Span
    block_size: int
    width: int
    dtype: str
    planes: int = 2

    @property
    def element_bytes(self) -> int:
        """Of a page, without its scales."""
        return self.block_size * self.width * DTYPES[self.dtype].bytes

    @property
    def page_bytes(self) -> int:
        if DTYPES[self.dtype].is_scaled:
            return (blocks_for(self.element_bytes, SCALE_BYTES) + self.block_size) * SCALE_BYTES
        return self.element_bytes

    @property
    def layer_bytes(self) -> int:
        """Of one head in one block."""
        return self.planes * self.page_bytes

    @property
    def block_bytes(self) -> int:
        return len(self.heads) * len(self.layers) * self.layer_bytes


def kv_layout(model: ModelSpec, partition: Partition, block_size: int, dtype: str) -> PoolLayout:
    attention = model.layers[0].mixer
    _, heads = partition.heads(attention.query_heads, attention.kv_heads)
    layers = partition.layers(len(model.layers))
    return PoolLayout(layers, heads.span, block_size, attention.head_dim, dtype)


def blocks_covering(tokens: Span, block_size: int) -> slice:
    """The entries of a block table that hold those positions."""
    return slice(tokens.start // block_size, blocks_for(tokens.stop, block_size))


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)
