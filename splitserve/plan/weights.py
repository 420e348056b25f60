"""Lists the weights that one rank loads, without loading any.

It mirrors `common/models`, with a method for each kind of layer. A test compares it with the
tensors of every family's loaded model, so a new kind of layer or a new weight must be added here.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, assert_never

from splitserve.common.base.spans import Cut, whole
from splitserve.common.spec.model import (
    AttentionSpec,
    CompressedAttentionSpec,
    CompressorSpec,
    DeltaNetSpec,
    IndexerSpec,
    KimiDeltaSpec,
    LatentAttentionSpec,
    LayerSpec,
    MambaSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    ShortConvSpec,
)
from splitserve.common.spec.rope import Rope
from splitserve.common.spec.topology import Partition
from splitserve.common.spec.vision import Dense, Merge, Norm, Projector, Standardise, TowerSpec
from splitserve.plan.matrices import Matrix


@dataclass(slots=True)
class RankWeights:
    model: ModelSpec
    partition: Partition
    context: int
    invariant: bool  # as `Ops.is_invariant`
    matrices: list[Matrix] = field(default_factory=list)
    floats: int = 0  # the elements of everything else, which is held in float32
    _tables: set[Hashable] = field(default_factory=set)

    def add_decoder(self) -> None:
        model, names, hidden = self.model, self.model.names, self.model.hidden_size
        own = self.partition.layers(model)
        for index in own:
            self._layer(f"{names.layers}.{names.first_layer + index}", model.layers[index])
        embeds, vocab = own.start == 0 or model.layer_inputs, self.partition.share(model.vocab_size)
        if embeds:
            self._linear(names.embedding, len(vocab), hidden, kind="embedding")
        if own.stop == len(model.layers) and not model.tied_embeddings:
            self._linear(names.head, len(vocab), hidden, kind="head")
        elif own.stop == len(model.layers) and not embeds:
            self._linear(names.embedding, len(vocab), hidden, kind="embedding")
        if spec := model.layer_inputs:
            rows, width = self.partition.share(spec.vocab_size), len(model.layers) * spec.width
            self._linear(spec.embedding, len(rows), width, kind="embedding")
            self._linear(spec.projection, len(own) * spec.width, hidden)
            self.floats += len(own) * spec.width
        self.floats += hidden
        if model.hyper:
            self._connection(names.final_connection, model.hyper.streams)

    def _layer(self, at: str, layer: LayerSpec) -> None:
        hidden = self.model.hidden_size
        for part in layer.parts:
            match part:
                case AttentionSpec():
                    self._attention(f"{at}.{part.module}", part)
                case LatentAttentionSpec():
                    self._latent_attention(f"{at}.{part.module}", part)
                case CompressedAttentionSpec():
                    self._compressed_attention(f"{at}.{part.module}", part)
                case KimiDeltaSpec():
                    self._kimi_delta(f"{at}.{part.module}", part)
                case MambaSpec():
                    self._mamba(f"{at}.{part.module}", part)
                case DeltaNetSpec():
                    self._delta_net(f"{at}.{part.module}", part)
                case ShortConvSpec():
                    self._short_conv(f"{at}.{part.module}", part)
                case MlpSpec():
                    self._mlp(f"{at}.{part.module}", part, hidden)
                case MoeSpec():
                    self._moe(at, part)
                case _:
                    assert_never(part)
        norms = (1 + bool(layer.mixer_output_norm)) * bool(layer.mixer)
        norms += (1 + bool(layer.mlp_output_norm)) * bool(layer.mlp) + 4 * bool(layer.parallel_mlp)
        if spec := self.model.layer_inputs:
            self._linear(f"{at}.{spec.gate}", spec.width, hidden)
            self._linear(f"{at}.{spec.output}", hidden, spec.width)
            norms += 2
        self.floats += norms * hidden
        if hyper := self.model.hyper:
            for name in hyper.mixer, hyper.mlp:
                self._connection(f"{at}.{name}", hyper.streams * (2 + hyper.streams))

    def _connection(self, at: str, mixes: int) -> None:
        self._linear(at, mixes, self.model.residual_width, kind="exact")
        self.floats += 2 * mixes

    def _attention(self, at: str, spec: AttentionSpec) -> None:
        hidden, size = self.model.hidden_size, spec.head_dim
        heads, kv_heads = self.partition.heads(spec.query_heads, spec.kv_heads)
        rows = {f"{part}_proj": len(kv_heads) * size for part in spec.projections}
        rows["q_proj"] = len(heads) * size * (1 + spec.gated)
        if spec.value_dim:
            rows["v_proj"] = len(kv_heads) * spec.value_dim
        for name, count in ({spec.fused: sum(rows.values())} if spec.fused else rows).items():
            kind = "sensitive" if name == "v_proj" else "plain"
            self._linear(f"{at}.{name}", count, hidden, spec.qkv_bias, kind=kind)
        values = heads * (spec.value_dim or size)
        self._joined(f"{at}.{spec.output}", hidden, values, spec.output_bias)
        self.floats += spec.value_scale != 1
        head_norms = 1 + (spec.projections != "q") + spec.value_norm
        norms = {None: 0, "weightless": 1, "head": head_norms, "all": len(heads) + len(kv_heads)}
        self.floats += norms[spec.qk_norm] * size + len(heads) * spec.sinks
        if spec.rope:
            self._rotations(spec.rope, size)
        if spec.query_scaling:
            self._table(spec.query_scaling, 1)

    def _latent_attention(self, at: str, spec: LatentAttentionSpec) -> None:
        hidden, rank = self.model.hidden_size, spec.latent_rank
        heads, _ = self.partition.heads(spec.query_heads, 1)
        queries = len(heads) * (spec.unrotated_dim + spec.rotated_dim)
        if spec.query_rank:
            self._linear(f"{at}.q_a_proj", spec.query_rank, hidden, spec.bias)
            self._linear(f"{at}.q_b_proj", queries, spec.query_rank)
        else:
            self._linear(f"{at}.q_proj", queries, hidden)
        self._linear(f"{at}.kv_a_proj_with_mqa", rank + spec.rotated_dim, hidden, spec.bias)
        # In its absorbed form, each head turns a query into a latent and a latent into a value.
        each_head = {"count": len(heads), "rows": len(heads), "kind": "floats"}
        self._linear(f"{at}.kv_b_proj", rank, spec.unrotated_dim, False, **each_head)
        self._linear(f"{at}.kv_b_proj", spec.value_dim, rank, False, **each_head)
        self._joined(f"{at}.o_proj", hidden, heads * spec.value_dim, spec.bias)
        self.floats += rank + (spec.query_rank or 0)
        if spec.rope:
            self._rotations(spec.rope, spec.rotated_dim)
        if spec.indexer and not spec.indexer.reused:
            self._indexer(f"{at}.indexer", spec.indexer, spec.query_rank or hidden)

    def _compressed_attention(self, at: str, spec: CompressedAttentionSpec) -> None:
        hidden, size, rank = self.model.hidden_size, spec.head_dim, spec.query_rank
        heads, groups = self.partition.heads(spec.query_heads, spec.output_groups)
        self._linear(f"{at}.wq_a", rank, hidden)
        self._linear(f"{at}.wkv", size, hidden)
        self._linear(f"{at}.wq_b", len(heads) * size, rank)
        each_group = {"count": len(groups), "rows": len(groups)}
        self._linear(
            f"{at}.wo_a", spec.output_rank, heads.of // groups.of * size, False, **each_group
        )
        self._joined(f"{at}.wo_b", hidden, groups * spec.output_rank)
        self.floats += rank + 2 * size + len(heads)
        self._rotations(spec.rope, size)
        if spec.compressor:
            self._compressor(f"{at}.compressor", spec.compressor)
        if spec.indexer:
            self._indexer(f"{at}.indexer", spec.indexer, rank)

    def _indexer(self, at: str, spec: IndexerSpec, query_rank: int) -> None:
        self._linear(f"{at}.wq_b", spec.heads * spec.head_dim, query_rank)
        self._linear(f"{at}.weights_proj", spec.heads, self.model.hidden_size, kind="exact")
        if spec.compressor:
            self._compressor(f"{at}.compressor", spec.compressor)
        else:
            self._linear(f"{at}.wk", spec.head_dim, self.model.hidden_size)
            self.floats += 2 * spec.head_dim

    def _compressor(self, at: str, spec: CompressorSpec) -> None:
        """Published checkpoints leave it in floats, and their configs do not say so."""
        self._linear(f"{at}.wkv", 2 * spec.input_width, self.model.hidden_size, kind="floats")
        self.floats += spec.tokens_per_entry * spec.input_width + spec.width

    def _kimi_delta(self, at: str, spec: KimiDeltaSpec) -> None:
        hidden, size = self.model.hidden_size, spec.head_dim
        heads, _ = self.partition.heads(spec.heads, spec.heads)
        own = heads * size
        for name in "qkv":
            self._linear(f"{at}.{name}_proj", len(own), hidden, fused=3)
        for name, count in {"f_a": size, "g_a": size, "b": len(heads)}.items():
            self._linear(f"{at}.{name}_proj", count, hidden, kind="as_stored")
        self._linear(f"{at}.f_b_proj", len(own), size, kind="as_stored")
        self._linear(f"{at}.g_b_proj", len(own), size)
        self._joined(f"{at}.o_proj", hidden, own)
        self.floats += len(own) * (3 * spec.taps + 2) + len(heads)

    def _mamba(self, at: str, spec: MambaSpec) -> None:
        hidden, (heads, groups) = (
            self.model.hidden_size,
            self.partition.heads(spec.heads, spec.groups),
        )
        x = heads * spec.head_dim
        channels = len(x) + 2 * len(groups) * spec.state_size
        self._linear(f"{at}.in_proj", len(x) + channels + len(heads), hidden, spec.projection_bias)
        self._joined(f"{at}.out_proj", hidden, x, spec.projection_bias)
        self.floats += channels * (spec.taps + spec.conv_bias) + 3 * len(heads) + len(x)

    def _delta_net(self, at: str, spec: DeltaNetSpec) -> None:
        hidden = self.model.hidden_size
        heads, key_heads = self.partition.heads(spec.value_heads, spec.key_heads)
        values = heads * spec.value_dim
        channels = len(values) + 2 * len(key_heads) * spec.key_dim
        inputs, rates = {"qkv": channels, "z": len(values)}, {"b": len(heads), "a": len(heads)}
        for rows, kind in (inputs, "plain"), (rates, "as_stored"):
            fused = {"".join(rows): sum(rows.values())}
            for name, count in (fused if spec.interleaved else rows).items():
                self._linear(f"{at}.in_proj_{name}", count, hidden, kind=kind)
        self._joined(f"{at}.out_proj", hidden, values)
        self.floats += channels * spec.taps + 2 * len(heads) + len(values)

    def _short_conv(self, at: str, spec: ShortConvSpec) -> None:
        own = self.partition.heads(spec.heads, spec.heads)[0] * spec.head_dim
        self._linear(f"{at}.in_proj", 3 * len(own), self.model.hidden_size, spec.bias)
        self._joined(f"{at}.out_proj", self.model.hidden_size, own, spec.bias)
        self.floats += len(own) * (spec.taps + spec.bias)

    def _mlp(self, at: str, spec: MlpSpec, width: int, count: int = 1, rows: int = 1) -> None:
        inner, stack = self.partition.share(spec.width), {"count": count, "rows": rows}
        outputs = len(inner) * (1 + spec.gated)
        for name in spec.inputs:
            each = outputs // len(spec.inputs)
            self._linear(f"{at}.{name}", each, width, spec.bias, fused=len(spec.inputs), **stack)
        self._joined(f"{at}.{spec.output}", width, inner, spec.bias, kind="sensitive", **stack)

    def _moe(self, at: str, spec: MoeSpec) -> None:
        hidden, router, topology = self.model.hidden_size, spec.router, self.partition.topology
        gates = router.experts + bool(spec.shared_gate)
        self._linear(f"{at}.{router.module}", gates, hidden, router.logit_bias, kind="exact")
        self.floats += router.experts * (bool(router.score_bias) + bool(router.expert_scales)) + 1
        if spec.shared:
            self._mlp(f"{at}.{spec.shared.module}", spec.shared, hidden)
        width = spec.bottleneck.width if spec.bottleneck else hidden
        # With expert parallelism, every replica's rows come to each replica.
        rows = router.top_k * (topology.dp if topology.ep else 1)
        count = len(self.partition.experts(router.experts))
        self._mlp(f"{at}.{spec.expert.module}.0", spec.expert, width, count, rows)
        if neck := spec.bottleneck:
            self._linear(f"{at}.{neck.down}", width, hidden, neck.bias)
            self._joined(f"{at}.{neck.up}", hidden, whole(width), neck.bias)

    def add_tower(self, spec: TowerSpec) -> None:
        width, names, size = spec.width, spec.names, spec.head_dim
        bias = spec.bias and not spec.clipped
        self._tower_linear(width, math.prod(spec.patch_axes or [3, spec.patch**2]), spec.bias)
        self.floats += (
            width * spec.table_side * (2 if spec.positions == "axes" else spec.table_side)
        )
        for _ in range(spec.depth):
            self._tower_linear((spec.heads + 2 * spec.kv_heads) * size, width, bias)
            self._tower_linear(width, spec.heads * size, bias)
            self._tower_linear(spec.mlp_width * len(names.mlp_inputs), width, bias)
            self._tower_linear(width, spec.mlp_width, bias)
            norms = (2 + len(names.output_norms or ())) * (1 + (spec.norm == "layer"))
            self.floats += norms * width + 3 * size * bool(names.head_norms)
        for steps in [spec.projector, *(steps for _, steps in spec.taps)]:
            self._projector(steps, spec)

    def _projector(self, steps: Projector, spec: TowerSpec) -> None:
        width = spec.width
        for step in steps:
            match step:
                case Norm():
                    self.floats += width * (1 + (step.kind == "layer"))
                case Merge():
                    width *= spec.merge**2 if step.mean_scale is None else 1
                case Standardise():
                    self.floats += 2 * width
                case Dense():
                    self._tower_linear(step.outputs, width, step.bias)
                    width = step.outputs
                case _:
                    assert_never(step)

    def _tower_linear(self, outputs: int, inputs: int, bias: bool) -> None:
        self._linear("", outputs, inputs, bias, kind="floats", rows=0)

    def _linear(
        self, module: str, outputs: int, inputs: int | Cut, bias: bool = False, **fields: Any
    ) -> None:
        """A matrix of which this rank computes those outputs. `fields` are those of `Matrix`."""
        matrix = Matrix(module, outputs, whole(inputs), **fields)
        self.matrices.append(replace(matrix, rows=0) if matrix.is_table else matrix)
        self.floats += bias * outputs * matrix.count

    def _joined(
        self, module: str, outputs: int, inputs: Cut, bias: bool = False, **fields: Any
    ) -> None:
        """A matrix whose inputs are spread over the columns, as `Division` divides it."""
        if self.invariant:
            self._linear(module, len(self.partition.share(outputs)), inputs.of, bias, **fields)
        else:
            self._linear(module, outputs, inputs, bias and not self.partition.column, **fields)

    def _rotations(self, rope: Rope, head_dim: int) -> None:
        self._table((rope, head_dim), 2 * len(rope.frequencies(head_dim)))

    def _table(self, key: Hashable, width: int) -> None:
        """It has a row for each position, and layers that are alike share it."""
        self.floats += (key not in self._tables) * self.context * width
        self._tables.add(key)
