"""Attention with grouped queries."""

from dataclasses import replace

import torch
from torch import Tensor

from splitserve.common.base.spans import Cut, Span
from splitserve.common.checkpoint.head_blocks import HeadRows
from splitserve.common.models.linear import Linear
from splitserve.common.models.loader import Loader, Rows, bands
from splitserve.common.spec.model import KV, AttentionSpec, ModelSpec
from splitserve.kernels.ops import AppendOptions, AttentionOptions, Batch, HeadNorms, Pages, planned


class Attention:
    def __init__(
        self, load: Loader, spec: AttentionSpec, model: ModelSpec, input_width: int | None = None
    ) -> None:
        load = load.under(spec.module)
        self._ops = load.ops
        self._rotations = load.rotations(spec.rope, spec.head_dim) if spec.rope else None
        self._scale = spec.scale or spec.head_dim**-0.5
        self._window = spec.window
        two_way = load.vision and load.vision.two_way
        sections = (load.vision and load.vision.rope_sections) or (0, 0, 0)
        self._is_two_way = two_way == "all" or (two_way == "windows" and bool(spec.window))
        pairs = 0 if self._rotations is None else self._rotations.shape[1] // 2
        # The axes take turns at the pairs, and time gets those that are left over.
        axes = [pair % 3 * (pair < 3 * sections[pair % 3]) for pair in range(pairs)]
        self._axes = torch.tensor(axes * 2, dtype=torch.int64).to(load.ops.device)
        query_heads, kv_heads = load.partition.heads(spec.query_heads, spec.kv_heads)
        self._gates = len(query_heads) * spec.head_dim * spec.gated
        rows = _projection_rows(spec, query_heads, kv_heads)
        inputs = input_width or model.hidden_size
        self._value_dim = value_dim = spec.value_dim or spec.head_dim
        if spec.blocks_by_head:
            heads = HeadRows(spec.kv_heads, spec.head_dim, value_dim)
            load.weights.join_heads(f"{load.prefix}k_proj", f"{load.prefix}v_proj", heads)
        self._qkv = Linear(load.sparing("v_proj"), rows, inputs, spec.qkv_bias)
        attended = load.partition.head_shares(spec.query_heads, spec.kv_heads, value_dim)
        self._output = Linear(load, {spec.output: model.hidden_size}, attended, spec.output_bias)

        self._head_norms = _head_norms(load, spec, model.norm_eps)
        self._joint_norms = (
            JointNorms(load, spec, model.norm_eps) if spec.qk_norm == "all" else None
        )
        distance = spec.rope.pair_distance(spec.head_dim) if spec.rope else None
        self._append = AppendOptions(spec.projections, 1 if spec.interleaved else distance)
        self._append = replace(self._append, value_padding=spec.head_dim - value_dim)
        self._value_scale = None
        if spec.value_scale != 1:
            self._value_scale = load.place(torch.tensor([[spec.value_scale]]))
        if spec.query_scaling:
            self._append = replace(self._append, query_scales=load.scales(spec.query_scaling))
        sinks = load.vector(spec.sinks_name, query_heads) if spec.sinks else None
        self._options = AttentionOptions(spec.first_position, spec.chunked, spec.score_cap, sinks)
        if spec.projections == "q":  # a checkpoint may hold these all the same
            for module in ("k_proj", "v_proj", spec.norms[1]):
                load.leave(module)

    def __call__(self, x: Tensor, states: dict[str, Pages], batch: Batch) -> Tensor:
        ops, pages = self._ops, states[KV]
        # qkv: [rows, (query_heads + 2 * kv_heads) * head_dim]
        gates, qkv = self._qkv(x).tensor_split([self._gates], dim=1)
        if self._joint_norms:
            qkv = self._joint_norms(qkv)
        placed, rotations = batch, self._rotations
        if batch.rotary_positions is not None:
            placed, rotations = planned(batch.plans, id(rotations), lambda: self._by_row(batch))
        queries = ops.rope_append(qkv, pages, placed, rotations, self._head_norms, self._append)
        if batch.horizons is not None and not self._is_two_way:
            batch = replace(batch, horizons=None)
        attended = ops.attention(
            queries, pages, batch, self._scale, self._window, self._value_dim, self._options
        )
        if self._value_scale is not None:  # attention is linear in its values
            attended = ops.combine(attended, self._value_scale.expand(len(x), 1))
        return self._output(ops.sigmoid_gate(attended, gates) if self._gates else attended)

    def _by_row(self, batch: Batch) -> tuple[Batch, Tensor | None]:
        """Under a multi-axis RoPE each row has a rotation of its own, in a table for the step."""
        ops, table, axes, rows = self._ops, self._rotations, self._axes, len(batch.positions)
        assert table is not None
        assert batch.rotary_positions is not None

        def fill(numbers: Tensor, rotations: Tensor, positions: Tensor) -> None:
            torch.arange(rows, out=numbers)
            torch.gather(table, 0, positions.long().index_select(1, axes), out=rotations)

        numbers, own = ops.empty(1, rows, torch.int32)[0], ops.empty(rows, len(axes), torch.float32)
        ops.call_out(fill, numbers, own, batch.rotary_positions)
        return replace(batch, positions=numbers), own


class JointNorms:
    """An RMS norm over all query heads, and one over all key heads, whichever column has them."""

    def __init__(self, load: Loader, spec: AttentionSpec, eps: float) -> None:
        self._ops, self._collectives, self._eps = load.ops, load.collectives, eps
        self._head_dim, partition = spec.head_dim, load.partition
        self._heads = partition.heads(spec.query_heads, spec.kv_heads)
        self._weights = [
            load.norm(name, heads * spec.head_dim).view(-1, spec.head_dim)
            for name, heads in zip(spec.norms, self._heads, strict=True)
        ]
        # One gather brings each column's query heads, and then its key heads unless an earlier
        # column has the same.
        self._counts, keys_so_far = [], 0
        for column in partition.topology.partitions[: partition.topology.tp]:
            queries, keys = column.heads(spec.query_heads, spec.kv_heads)
            self._counts += [len(queries), keys.span.stop - keys_so_far]
            keys_so_far = keys.span.stop
        edges = [sum(self._counts[:at]) for at in range(0, len(self._counts) + 1, 2)]
        self._shares = list(map(Span, edges, edges[1:]))

    def __call__(self, qkv: Tensor) -> Tensor:
        ops, widths = self._ops, [weight.numel() for weight in self._weights]
        own = ops.head_squares(qkv[:, : sum(widths)], self._head_dim)
        squares = self._collectives.all_gather(own, self._shares)
        by_column = squares.split_with_sizes(self._counts, dim=1)
        *parts, values = qkv.split_with_sizes([*widths, widths[1]], dim=1)
        for n, (weight, heads) in enumerate(zip(self._weights, self._heads, strict=True)):
            every = ops.concatenate(list(by_column[n::2]))
            parts[n] = ops.span_norm(parts[n], every, weight, self._eps, heads.of, heads.span.start)
        return ops.concatenate([*parts, values])


def _projection_rows(spec: AttentionSpec, query_heads: Cut, kv_heads: Cut) -> dict[str, Rows]:
    """Any gates, and then the queries, keys and values."""
    cuts = [query_heads * spec.head_dim, *[kv_heads * spec.head_dim] * (len(spec.projections) - 1)]
    if spec.value_dim:
        cuts[2] = kv_heads * spec.value_dim
    if spec.fused:
        return {spec.fused: bands(*cuts)}
    rows: dict[str, Rows] = {
        f"{part}_proj": cut for part, cut in zip(spec.projections, cuts, strict=True)
    }
    if spec.gated:
        halves = [2 * head + is_gate for is_gate in (1, 0) for head in query_heads.span]
        rows["q_proj"] = [Cut(Span(n, n + 1), 2 * query_heads.of) * spec.head_dim for n in halves]
    return rows


def _head_norms(load: Loader, spec: AttentionSpec, eps: float) -> HeadNorms | None:
    if spec.qk_norm not in ("head", "weightless"):
        return None
    ones = load.place(torch.ones(spec.head_dim))

    def weight(name: str) -> Tensor:
        return load.norm(name, spec.head_dim) if spec.qk_norm == "head" else ones

    key = None if spec.projections == "q" else weight(spec.norms[1])
    return HeadNorms(weight(spec.norms[0]), key, eps, ones if spec.value_norm else None)
