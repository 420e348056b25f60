"""Multi-head latent attention: one cached latent stands for every head's key and value."""

import torch
from torch import Tensor

from splitserve.common.models.linear import LatentLinear, Linear
from splitserve.common.models.loader import Loader
from splitserve.common.spec.model import KV, LatentAttentionSpec, ModelSpec
from splitserve.kernels.ops import Batch, Pages


class LatentAttention:
    """Columns split the heads, and each computes and caches the whole latent."""

    def __init__(self, load: Loader, spec: LatentAttentionSpec, model: ModelSpec) -> None:
        load = load.under(spec.module)
        self._ops = load.ops
        self._spec = spec
        self._rotations = load.rotations(spec.rope, spec.rotated_dim)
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

    def __call__(self, x: Tensor, states: dict[str, Pages], batch: Batch) -> Tensor:
        ops, spec, pages = self._ops, self._spec, states[KV]
        latent = self._latent(x)  # [rows, latent_rank + rotated_dim]
        if self._query_bottleneck:
            down, norm = self._query_bottleneck
            x = ops.add_norm(None, down(x), norm, spec.norm_eps)
        queries = self._query(x)  # [rows, heads * (unrotated_dim + rotated_dim)]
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
        return self._output(self._expansion.attend(absorbed, queries, pages, batch, spec))


def _halves_order(spec: LatentAttentionSpec, heads: int, unrotated: int) -> Tensor | None:
    """The kernels pair the halves of a rotated part. Reordered alike, q and k score the same."""
    if not spec.interleaved:
        return None
    rows = torch.arange(heads * (unrotated + spec.rotated_dim)).view(heads, -1)
    parts = rows[:, :unrotated], rows[:, unrotated::2], rows[:, unrotated + 1 :: 2]
    return torch.cat(parts, dim=1).flatten()
