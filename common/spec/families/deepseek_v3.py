"""DeepSeek-V3 and R1: latent attention, and experts after a few dense layers."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from splitserve.common.spec.families.base import Multiplier
from splitserve.common.spec.families.mtp import AppendedMtpConfig
from splitserve.common.spec.families.parts import SigmoidRouterConfig
from splitserve.common.spec.model import (
    LatentAttentionSpec,
    LayerSpec,
    MlpSpec,
    ModelNames,
    MoeSpec,
)

_LATENT_NORM_EPS = 1e-6  # whatever rms_norm_eps is


class DeepseekV3Config(AppendedMtpConfig, SigmoidRouterConfig):
    # The alias is for Kimi K2.5 as `transformers` saves it, under a name meant for its tower.
    names = ModelNames(
        aliases=((r"^model\.blocks\.", "model.layers."),), draft_marker="eh_proj.weight"
    )

    max_position_embeddings: PositiveInt = 4096
    q_lora_rank: PositiveInt | None = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = Field(64, multiple_of=2)
    v_head_dim: PositiveInt = 128
    rope_interleave: bool = True
    attention_bias: bool = False

    first_k_dense_replace: NonNegativeInt = 3
    moe_intermediate_size: PositiveInt = 2048
    n_shared_experts: NonNegativeInt = 1
    n_routed_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    routed_scaling_factor: Multiplier = 2.5
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1

    def layer(self, index: int) -> LayerSpec:
        head_dim = self.qk_nope_head_dim + self.qk_rope_head_dim
        attention = LatentAttentionSpec(
            query_heads=self.num_attention_heads,
            query_rank=self.q_lora_rank,
            latent_rank=self.kv_lora_rank,
            unrotated_dim=self.qk_nope_head_dim,
            rotated_dim=self.qk_rope_head_dim,
            value_dim=self.v_head_dim,
            rope=self.rope_parameters,
            interleaved=self.rope_interleave,
            scale=head_dim**-0.5 * self.rope_parameters.whole_head_amplitude() ** 2,
            norm_eps=_LATENT_NORM_EPS,
            bias=self.attention_bias,
        )
        if index < self.first_k_dense_replace:
            return LayerSpec(attention, MlpSpec(self.intermediate_size))
        expert = MlpSpec(self.moe_intermediate_size, module="mlp.experts")
        shared = MlpSpec(expert.width * self.n_shared_experts, module="mlp.shared_experts")
        return LayerSpec(
            attention, MoeSpec(self.router("mlp.gate"), expert, shared if shared.width else None)
        )
