"""Multi-head latent attention: one cached latent stands for every head's key and value."""

import torch
from torch import Tensor

from splitserve.common.models.layers.indexer import Indexer
from splitserve.common.models.linear import LatentLinear, Linear
from splitserve.common.models.loader import Loader
from splitserve.common.models.stream import Cache, Stream
from splitserve.common.spec.model import KV, LatentAttentionSpec, ModelSpec
from splitserve.kernels.ops import Entries, Rotation


class LatentAttention:
    """Columns split the heads, and each computes and caches the whole latent."""

    def __init__(self, load: Loader, spec: LatentAttentionSpec, model: ModelSpec) -> None:
        load = load.under(spec.module)
        self._ops = load.ops
        self._spec = spec
        self._rotations = load.rotations(spec.rope, spec.rotated_dim) if spec.rope else None
        hidden, rank = model.hidden_size, spec.latent_rank
        heads, _ = load.partition.heads(spec.query_heads, 1)

        self._query_bottleneck = None
        if spec.query_rank:
            self._query_bottleneck = (
                Linear(load, {"q_a_proj": spec.query_rank}, hidden, spec.bias),
                load.norm("q_a_layernorm", spec.query_rank),
            )
        query_width = heads * (spec.unrotated_dim + spec.rotated_dim)
        self._query = Linear(
            load,
            {"q_b_proj" if spec.query_rank else "q_proj": query_width},
            spec.query_rank or hidden,
            order=_halves_order(spec, len(heads), spec.unrotated_dim),
        )
        self._latent = Linear(
            load,
            {"kv_a_proj_with_mqa": rank + spec.rotated_dim},
            hidden,
            spec.bias,
            order=_halves_order(spec, 1, rank),
        )
        self._latent_norm = load.norm("kv_a_layernorm", rank)

        widths = [spec.unrotated_dim, spec.value_dim]
        self._expansion = LatentLinear(load, "kv_b_proj", heads, widths, rank)
        values = load.partition.head_shares(spec.query_heads, 1, spec.value_dim)
        self._output = Linear(load, {"o_proj": hidden}, values, spec.bias)

        self._indexer = None
        if spec.indexer and spec.indexer.reused:
            load.leave("indexer")  # a checkpoint may hold it all the same
        elif spec.indexer:
            assert self._rotations is not None
            rotation = Rotation(self._rotations, spec.indexer.interleaved)
            self._indexer = Indexer(load, spec.indexer, model, spec.query_rank or hidden, rotation)

    def __call__(self, x: Tensor, caches: dict[str, Cache], stream: Stream) -> Tensor:
        ops, spec, (pages, batch), narrowed = self._ops, self._spec, caches[KV], x
        latent = self._latent(x)  # [rows, latent_rank + rotated_dim]
        if self._query_bottleneck:
            down, norm = self._query_bottleneck
            narrowed = ops.add_norm(None, down(x), norm, spec.norm_eps)
        queries = self._query(narrowed)  # [rows, heads * (unrotated_dim + rotated_dim)]
        absorbed = self._expansion.absorb(queries)
        absorbed = ops.latent_append(
            queries,
            absorbed,
            latent,
            pages,
            batch,
            self._rotations,
            self._latent_norm,
            spec.norm_eps,
        )
        if self._indexer:
            stream.chosen = self._indexer(x, narrowed, caches, spec.first_position)
        chosen = stream.chosen if spec.indexer else None
        latents = Entries(pages, batch, spec.first_position, chosen=chosen)
        return self._output(self._expansion.attend(absorbed, queries, latents, spec.scale))


def _halves_order(spec: LatentAttentionSpec, heads: int, unrotated: int) -> Tensor | None:
    """The kernels pair the halves of a rotated part. Reordered alike, q and k score the same."""
    if not spec.interleaved:
        return None
    rows = torch.arange(heads * (unrotated + spec.rotated_dim)).view(heads, -1)
    parts = rows[:, :unrotated], rows[:, unrotated::2], rows[:, unrotated + 1 :: 2]
    return torch.cat(parts, dim=1).flatten()
