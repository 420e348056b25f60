"""Which part of a model's KV a pool holds, and where each byte of it lies."""

from dataclasses import dataclass

from splitserve.common.dtypes import DTYPE_BYTES
from splitserve.common.models.spec import ModelSpec


@dataclass(frozen=True, slots=True)
class Span:
    """A half-open range along one axis of the whole, unsharded model."""

    start: int
    stop: int

    def __len__(self) -> int:
        return max(0, self.stop - self.start)

    def __and__(self, other: "Span") -> "Span":
        return Span(max(self.start, other.start), min(self.stop, other.stop))


@dataclass(frozen=True, slots=True)
class KvLayout:
    """Head-major, with all layers side by side: a block, or any heads of it, is one read."""

    layers: Span
    heads: Span
    block_size: int
    head_dim: int
    dtype: str

    @classmethod
    def whole(cls, model: ModelSpec, block_size: int, dtype: str) -> "KvLayout":
        attention = model.layers[0].mixer
        layers, heads = Span(0, len(model.layers)), Span(0, attention.kv_heads)
        return cls(layers, heads, block_size, attention.head_dim, dtype)

    @property
    def block_shape(self) -> tuple[int, int, int, int, int]:
        return len(self.heads), len(self.layers), 2, self.block_size, self.head_dim

    @property
    def token_bytes(self) -> int:
        """Of one key or one value."""
        return self.head_dim * DTYPE_BYTES[self.dtype]

    @property
    def page_bytes(self) -> int:
        return self.block_size * self.token_bytes

    @property
    def block_bytes(self) -> int:
        return len(self.heads) * len(self.layers) * 2 * self.page_bytes


def blocks_covering(tokens: Span, block_size: int) -> slice:
    """The entries of a block table that hold those positions."""
    return slice(tokens.start // block_size, blocks_for(tokens.stop, block_size))


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)
