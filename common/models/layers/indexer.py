"""The indexer of sparse attention, which picks the cache entries that each row reads."""

from torch import Tensor

from splitserve.common.models.layers.compressor import Compressor
from splitserve.common.models.linear import Linear
from splitserve.common.models.loader import Loader
from splitserve.common.models.stream import Cache
from splitserve.common.spec.model import INDEX_KEYS, IndexerSpec, ModelSpec
from splitserve.kernels.ops import Entries, Rotation

_KEY_NORM_EPS = 1e-6  # whatever rms_norm_eps is


class Indexer:
    """Every column computes all its heads, so all make the same choice with no collective.

    The published scores have a positive factor too, which changes no choice.
    """

    def __init__(
        self, load: Loader, spec: IndexerSpec, model: ModelSpec, query_rank: int, rotation: Rotation
    ) -> None:
        load = load.under("indexer")
        self._ops, self._spec, self._rotation = load.ops, spec, rotation
        self._context = load.context
        self._query = Linear(load, {"wq_b": spec.heads * spec.head_dim}, query_rank)
        self._weights = Linear(load, {"weights_proj": spec.heads}, model.hidden_size, exact=True)
        self._keys = (
            Compressor(load, spec.compressor, model, rotation)
            if spec.compressor
            else _TokenKeys(load, spec.head_dim, model, rotation)
        )

    def __call__(
        self, x: Tensor, narrowed: Tensor, caches: dict[str, Cache], first: int = 0
    ) -> Tensor:
        """[rows, top_k]. `narrowed` is what the layer's own queries are made from."""
        ops, spec, (pages, batch) = self._ops, self._spec, caches[INDEX_KEYS]
        self._keys.append(x, caches)
        queries = self._query(narrowed)
        queries = ops.rotate_heads(queries, spec.head_dim, batch.positions, self._rotation)
        keys, most = Entries(pages, batch, first), self._context // pages.tokens_per_entry
        return ops.select_entries(queries, self._weights(x), keys, spec.top_k, most)


class _TokenKeys:
    def __init__(self, load: Loader, width: int, model: ModelSpec, rotation: Rotation) -> None:
        self._ops, self._rotation = load.ops, rotation
        self._key = Linear(load, {"wk": width}, model.hidden_size)
        self._norm, self._bias = load.norm("k_norm", width), load.vector("k_norm.bias", width)

    def append(self, x: Tensor, caches: dict[str, Cache]) -> None:
        ops, (pages, batch) = self._ops, caches[INDEX_KEYS]
        keys = ops.add_norm(None, self._key(x), self._norm, _KEY_NORM_EPS, bias=self._bias)
        keys = ops.rotate_heads(keys, len(self._norm), batch.positions, self._rotation)
        ops.append_entries(keys, pages, batch)
