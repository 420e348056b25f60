"""DeepSeek-V4's attention: a window of tokens, and compressed entries for all that came before."""

from dataclasses import replace

import torch
from torch import Tensor

from splitserve.common.base.spans import Cut, Span
from splitserve.common.models.layers.compressor import Compressor
from splitserve.common.models.layers.indexer import Indexer
from splitserve.common.models.linear import Linear
from splitserve.common.models.loader import Loader
from splitserve.common.models.stream import Cache, Stream
from splitserve.common.spec.model import COMPRESSED_KV, KV, CompressedAttentionSpec, ModelSpec
from splitserve.kernels.ops import Entries, Rotation


class CompressedAttention:
    """Columns split the groups of heads, and each computes and caches every key."""

    def __init__(self, load: Loader, spec: CompressedAttentionSpec, model: ModelSpec) -> None:
        load = load.under(spec.module)
        self._ops, self._spec, self._eps = load.ops, spec, model.norm_eps
        hidden, dim, rank = model.hidden_size, spec.head_dim, spec.query_rank
        heads, groups = load.partition.heads(spec.query_heads, spec.output_groups)
        rotation = Rotation(load.rotations(spec.rope, dim), interleaved=True, trailing=True)
        self._rotation, self._unrotation = rotation, replace(rotation, backwards=True)

        self._input = Linear(load, {"wq_a": rank, "wkv": dim}, hidden)
        self._query = Linear(load, {"wq_b": heads * dim}, rank)
        self._query_norm, self._key_norm = load.norm("q_norm", rank), load.norm("kv_norm", dim)
        self._head_norm = load.place(torch.ones(dim))
        self._sinks = load.vector("attn_sink", heads)
        self._compressor = spec.compressor and Compressor(load, spec.compressor, model, rotation)
        self._indexer = spec.indexer and Indexer(load, spec.indexer, model, rank, rotation)

        group_width = spec.query_heads // spec.output_groups * dim
        rows = [Cut(Span(group, group + 1), groups.of) * spec.output_rank for group in groups.span]
        self._groups = [Linear(load, {"wo_a": own}, group_width) for own in rows]
        shares = load.partition.head_shares(groups.of, groups.of, spec.output_rank)
        self._output = Linear(load, {"wo_b": hidden}, shares)

    def __call__(self, x: Tensor, caches: dict[str, Cache], _: Stream) -> Tensor:
        ops, spec, eps, (pages, batch) = self._ops, self._spec, self._eps, caches[KV]
        placed = spec.head_dim, batch.positions
        narrowed, keys = self._input(x).tensor_split([spec.query_rank], dim=1)
        narrowed = ops.add_norm(None, narrowed, self._query_norm, eps)
        queries = self._query(narrowed)  # [rows, heads * head_dim]
        queries = ops.rotate_heads(queries, *placed, self._rotation, self._head_norm, eps)
        keys = ops.rotate_heads(keys, *placed, self._rotation, self._key_norm, eps)
        ops.append_entries(keys, pages, batch)

        sources = [Entries(pages, batch, spec.first_position, spec.window)]
        if self._compressor:
            self._compressor.append(x, caches)
            chosen = self._indexer(x, narrowed, caches) if self._indexer else None
            sources.append(Entries(*caches[COMPRESSED_KV], chosen=chosen))
        attended = ops.sparse_attention(queries, sources, spec.head_dim**-0.5, sinks=self._sinks)
        attended = ops.rotate_heads(attended, *placed, self._unrotation)
        parts = zip(self._groups, attended.tensor_split(len(self._groups), dim=1), strict=True)
        return self._output(ops.concatenate([group(part) for group, part in parts]))
