"""DeepSeek-V3, R1 and Kimi K2: latent attention, and experts after a few dense layers."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from splitserve.common.spec.families.base import Multiplier
from splitserve.common.spec.families.mtp import AppendedMtpConfig
from splitserve.common.spec.families.parts import (
    LatentAttentionConfig,
    SharedExpertsConfig,
    SigmoidRouterConfig,
)
from splitserve.common.spec.model import LayerSpec, ModelNames


class DeepseekV3Config(
    AppendedMtpConfig, LatentAttentionConfig, SharedExpertsConfig, SigmoidRouterConfig
):
    # The alias is for Kimi K2.5 as `transformers` saves it, under a name meant for its tower.
    names = ModelNames(
        aliases=((r"^model\.blocks\.", "model.layers."),), draft_marker="eh_proj.weight"
    )

    max_position_embeddings: PositiveInt = 4096
    first_k_dense_replace: NonNegativeInt = 3
    moe_intermediate_size: PositiveInt = 2048
    n_routed_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    routed_scaling_factor: Multiplier = 2.5
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(self.latent_attention(), self.mlp(index, self.router("mlp.gate")))
