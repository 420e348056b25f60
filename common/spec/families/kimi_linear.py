"""Kimi Linear: mostly Kimi Delta Attention, with unrotated latent attention in every few layers."""

from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from splitserve.common.spec.families.base import Multiplier, spelled
from splitserve.common.spec.families.parts import (
    LatentAttentionConfig,
    ListedMlpsConfig,
    SigmoidRouterConfig,
    Taps,
)
from splitserve.common.spec.model import KimiDeltaSpec, LayerSpec, ModelNames, MoeSpec


class _LinearAttention(BaseModel, extra="forbid"):
    """As published. Its layers count from 1."""

    head_dim: PositiveInt | None = None
    num_heads: PositiveInt | None = None
    short_conv_kernel_size: Taps | None = None
    full_attn_layers: list[int] | None = None
    kda_layers: list[int] | None = None


class KimiLinearConfig(LatentAttentionConfig, ListedMlpsConfig, SigmoidRouterConfig):
    names = ModelNames(aliases=((r"\.block_sparse_moe\.", ".mlp."), (r"\.forget_gate\.", ".")))

    max_position_embeddings: PositiveInt = spelled(
        1048576, "model_max_length", "max_position_embeddings"
    )
    rms_norm_eps: Multiplier = 1e-5
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    num_nextn_predict_layers: Literal[0] = 0

    q_lora_rank: PositiveInt | None = None
    mla_use_nope: Literal[True] = True
    linear_attn_config: _LinearAttention = _LinearAttention()
    linear_head_dim: PositiveInt = 128
    linear_num_heads: PositiveInt = 32
    linear_conv_kernel_dim: Taps = 4

    first_k_dense_replace: NonNegativeInt = 1
    moe_intermediate_size: PositiveInt = 1024
    n_shared_experts: NonNegativeInt = spelled(1, "num_shared_experts", "n_shared_experts")
    n_routed_experts: PositiveInt = spelled(256, "num_experts", "num_local_experts")
    num_experts_per_tok: PositiveInt = spelled(8, "num_experts_per_token", "num_experts_per_tok")
    norm_topk_prob: bool = spelled(True, "moe_renormalize", "norm_topk_prob")
    routed_scaling_factor: Multiplier = 2.446
    n_group: PositiveInt = spelled(1, "num_expert_group", "n_group")
    topk_group: PositiveInt = 1
    use_grouped_topk: Literal[True] = True
    moe_router_activation_func: Literal["sigmoid"] = "sigmoid"

    # What Kimi K3 adds. They are listed so that they are refused by name.
    attn_res_block_size: None = None
    routed_expert_hidden_size: None = None
    mla_use_output_gate: Literal[False] = False

    def rope(self) -> None:
        return None

    def layer(self, index: int) -> LayerSpec:
        mlp, linear = self.mlp(index, self.router("mlp.gate")), self.linear_attn_config
        if isinstance(mlp, MoeSpec):
            mlp = replace(mlp, expert=replace(mlp.expert, inputs=("w1", "w3"), output="w2"))
        if self.layer_is(index, "full_attention", usually=self._attends(index)):
            return LayerSpec(replace(self.latent_attention(), interleaved=False), mlp)
        delta = KimiDeltaSpec(
            heads=linear.num_heads or self.linear_num_heads,
            head_dim=linear.head_dim or self.linear_head_dim,
            taps=linear.short_conv_kernel_size or self.linear_conv_kernel_dim,
        )
        return LayerSpec(delta, mlp)

    def _attends(self, index: int) -> bool:
        full, delta = self.linear_attn_config.full_attn_layers, self.linear_attn_config.kda_layers
        if full is None and delta is None:
            return index > 0 and index % 4 == 0
        if sorted((full or []) + (delta or [])) != list(range(1, self.num_hidden_layers + 1)):
            raise ValueError("full_attn_layers and kda_layers must together list each layer once")
        return index + 1 in (full or [])
