"""Gemma 4: wider heads in global layers, and perhaps shared KV, per-layer inputs or experts."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from splitserve.common.spec.families.gemma3 import Gemma3Config
from splitserve.common.spec.model import (
    AttentionSpec,
    LayerInputsSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    ParallelMlpSpec,
    RouterSpec,
)
from splitserve.kernels.glu import GEGLU


class _Heads(BaseModel, extra="forbid"):
    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class Gemma4Config(Gemma3Config):
    default_ropes: ClassVar[dict[str, Any]] = {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    }

    vocab_size: PositiveInt = 262144
    num_hidden_layers: PositiveInt = 30
    sliding_window: PositiveInt = 512
    sliding_window_pattern: Literal[6] = 6
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[NonNegativeInt, _Heads] | None = None  # a later spelling of those two
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: NonNegativeInt | None = 256
    vocab_size_per_layer_input: PositiveInt = 262144
    enable_moe_block: bool = False
    num_experts: PositiveInt | None = None
    top_k_experts: PositiveInt | None = None
    moe_intermediate_size: PositiveInt | None = None

    def slides(self, index: int) -> bool:
        return super().slides(index) and index + 1 < self.num_hidden_layers

    def layer_attention(self, index: int, **options: Any) -> AttentionSpec:
        heads, one_projection = _Heads(), self.attention_k_eq_v and not self.slides(index)
        if self.per_layer_config is not None:
            heads = self.per_layer_config.get(index, heads)
        elif not self.slides(index):
            kv_heads = self.num_global_key_value_heads if one_projection else None
            heads = _Heads(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)
        sizes = {"head_dim": heads.head_dim, "kv_heads": heads.num_key_value_heads}
        options |= {name: size for name, size in sizes.items() if size}
        parts = "q" if self._shares_kv(index) else "qk" if one_projection else "qkv"
        return super().layer_attention(
            index, scale=1, value_norm=True, projections=parts, **options
        )

    def layer(self, index: int) -> LayerSpec:
        doubled = self.use_double_wide_mlp and self._shares_kv(index)
        dense = MlpSpec(self.intermediate_size * (1 + doubled), activation=GEGLU)
        layer = replace(super().layer(index), mlp=dense, scalar="layer_scalar")
        if not self.enable_moe_block:
            return layer
        parallel = ParallelMlpSpec(
            dense,
            dense_output_norm="post_feedforward_layernorm_1",
            router_scale="router.scale",
            experts_norm="pre_feedforward_layernorm_2",
            experts_output_norm="post_feedforward_layernorm_2",
        )
        return replace(layer, mlp=self._moe(), parallel_mlp=parallel)

    def spec(self) -> ModelSpec:
        spec = replace(super().spec(), norm_offset=0, layer_inputs=self._layer_inputs())
        kept = [layer.states for layer in spec.layers]
        if any(layer.mixer and layer.mixer.states not in kept for layer in spec.layers):
            raise ValueError("num_kv_shared_layers must leave a layer of each type unshared")
        return spec

    def _shares_kv(self, index: int) -> bool:
        return index >= self.num_hidden_layers - self.num_kv_shared_layers

    def _moe(self) -> MoeSpec:
        experts, top_k, width = self.num_experts, self.top_k_experts, self.moe_intermediate_size
        if not (experts and top_k and width):
            raise ValueError(
                "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
            )
        if top_k > experts:
            raise ValueError("top_k_experts must not exceed num_experts")
        scales = "router.per_expert_scale"
        router = RouterSpec(experts, top_k, module="router.proj", expert_scales=scales)
        return MoeSpec(router, MlpSpec(width, activation=GEGLU, module="experts"))

    def _layer_inputs(self) -> LayerInputsSpec | None:
        if not self.hidden_size_per_layer_input:
            return None
        if self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input must be at least vocab_size")
        return LayerInputsSpec(
            width=self.hidden_size_per_layer_input,
            vocab_size=self.vocab_size_per_layer_input,
            embedding="model.embed_tokens_per_layer",
            projection="model.per_layer_model_projection",
            norm="model.per_layer_projection_norm",
            gate="per_layer_input_gate",
            output="per_layer_projection",
            output_norm="post_per_layer_input_norm",
        )
