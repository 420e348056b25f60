"""GLM-4.5 to 4.7: grouped queries that rotate by half, and DeepSeek-V3's experts."""

from pydantic import NonNegativeInt, PositiveInt

from splitserve.common.spec.families.base import Multiplier, spelled
from splitserve.common.spec.families.mtp import AppendedMtpConfig
from splitserve.common.spec.families.parts import SharedExpertsConfig, SigmoidRouterConfig
from splitserve.common.spec.model import LayerSpec, ModelNames


class Glm4MoeConfig(AppendedMtpConfig, SharedExpertsConfig, SigmoidRouterConfig):
    names = ModelNames(draft_marker="eh_proj.weight")
    default_rotary_factor = 0.5

    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: Multiplier = 1e-5
    attention_bias: bool = False
    use_qk_norm: bool = False

    first_k_dense_replace: NonNegativeInt = 1
    moe_intermediate_size: PositiveInt = 1408
    n_routed_experts: PositiveInt = spelled(128, "n_routed_experts", "num_local_experts")
    num_experts_per_tok: PositiveInt = 8
    routed_scaling_factor: Multiplier = 1
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1

    def layer(self, index: int) -> LayerSpec:
        attention = self.attention(
            qkv_bias=self.attention_bias, qk_norm="head" if self.use_qk_norm else None
        )
        return LayerSpec(attention, self.mlp(index, self.router("mlp.gate")))
