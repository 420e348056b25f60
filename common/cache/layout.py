"""Which part of a model's state a pool holds, and where each byte of it lies."""

from dataclasses import dataclass, replace

from splitserve.common.base.dtypes import DTYPES
from splitserve.common.base.spans import Span
from splitserve.common.spec.model import DRAFT_KV, FEATURES, KV, PAGED, DraftSpec, ModelSpec
from splitserve.common.spec.topology import Partition

SCALE_BYTES = 4
STAGING_BYTES = 8 << 20  # of a buffer that takes pages on their way into another layout
_WIDEST_FEATURE_PAGE = 256


@dataclass(frozen=True, slots=True)
class PoolLayout:
    """An array of pages, [block][head][layer][plane]. Planes are such as keys and values.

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


# A rank's pools, by the name of their state. There is always one for KV, though it may be empty.
CacheLayout = dict[str, PoolLayout]


def cache_layout(
    model: ModelSpec, partition: Partition, block_size: int, dtype: str
) -> CacheLayout:
    """A pool numbers only the layers that keep its state. A slot is a block of one token."""
    own = partition.layers(len(model.layers))
    pools = {KV: PoolLayout(Span(0, 0), Span(0, 0), block_size, 0, dtype)}
    for name, state in {n: s for layer in model.layers for n, s in layer.states.items()}.items():
        keeps = [name in layer.states for layer in model.layers]
        layers = Span(sum(keeps[: own.start]), sum(keeps[: own.stop]))
        heads, groups = partition.heads(state.heads, state.groups)
        size, kind = (block_size, dtype) if name == KV else (1, "float32")
        units = groups if state.per_group else heads
        pools[name] = PoolLayout(layers, units.span, size, state.width, kind, state.planes)
    return pools


def draft_layout(
    draft: DraftSpec, partition: Partition, kv: PoolLayout, weight_dtype: str
) -> CacheLayout:
    """A drafter's pools share the blocks of `kv`. They are empty but on a replica's leader."""
    pools = {DRAFT_KV: cache_layout(draft.model, Partition(), kv.block_size, kv.dtype)[KV]}
    if draft.eagle:
        hidden = draft.model.hidden_size
        width = max(n for n in range(1, _WIDEST_FEATURE_PAGE + 1) if hidden % n == 0)
        heads = Span(0, hidden // width)
        pools[FEATURES] = PoolLayout(Span(0, 1), heads, kv.block_size, width, weight_dtype, 1)
    if partition.rank_in_replica:
        return {name: replace(pool, layers=Span(0, 0)) for name, pool in pools.items()}
    return pools


def block_bytes(layout: CacheLayout) -> int:
    return sum(pool.block_bytes for name, pool in layout.items() if name in PAGED)


def slot_bytes(layout: CacheLayout) -> int:
    return sum(pool.block_bytes for name, pool in layout.items() if name not in PAGED)


def blocks_covering(tokens: Span, block_size: int) -> slice:
    """The entries of a block table that hold those positions."""
    return slice(tokens.start // block_size, blocks_for(tokens.stop, block_size))


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)
