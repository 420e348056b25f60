"""DeepSeek-V2: V3's layers, with a softmax router that may keep to its best groups."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from splitserve.common.spec.families.base import Multiplier, spelled
from splitserve.common.spec.families.parts import (
    LatentAttentionConfig,
    SharedExpertsConfig,
    checked_router,
)
from splitserve.common.spec.model import LayerSpec, RouterSpec


class DeepseekV2Config(LatentAttentionConfig, SharedExpertsConfig):
    max_position_embeddings: PositiveInt = 2048
    rope_interleave: Literal[True] = True
    mlp_bias: bool = False

    first_k_dense_replace: NonNegativeInt = 0
    moe_intermediate_size: PositiveInt = 1407
    n_shared_experts: NonNegativeInt = 2
    n_routed_experts: PositiveInt = spelled(64, "n_routed_experts", "num_experts")
    num_experts_per_tok: PositiveInt
    routed_scaling_factor: Multiplier = 1
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"
    n_group: PositiveInt | None = None
    topk_group: PositiveInt | None = None
    scoring_func: Literal["softmax"] = "softmax"
    # DeepSeek's own code then normalises in place of scaling, and `transformers` does not.
    norm_topk_prob: Literal[False] | None = False

    def layer(self, index: int) -> LayerSpec:
        groups, top_groups = (
            (1, 1) if self.topk_method == "greedy" else (self.n_group, self.topk_group)
        )
        if not (groups and top_groups):
            raise ValueError("group_limited_greedy needs n_group and topk_group")
        router = RouterSpec(
            experts=self.n_routed_experts,
            top_k=self.num_experts_per_tok,
            normalize=False,
            scale=self.routed_scaling_factor,
            groups=groups,
            top_groups=top_groups,
        )
        mlp = self.mlp(index, checked_router(router), self.mlp_bias)
        return LayerSpec(self.latent_attention(), mlp)
