"""Qwen3-MoE: Qwen3 with a mixture of experts in all or some layers."""

from dataclasses import replace

from pydantic import NonNegativeInt, PositiveInt

from splitserve.common.spec.families.base import spelled
from splitserve.common.spec.families.parts import checked_router
from splitserve.common.spec.families.qwen3 import Qwen3Config
from splitserve.common.spec.model import LayerSpec, MlpSpec, MoeSpec, RouterSpec


class Qwen3MoeConfig(Qwen3Config):
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None
    num_experts: NonNegativeInt = spelled(128, "num_experts", "num_local_experts")
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: bool = False
    moe_intermediate_size: PositiveInt = 768
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def window(self, index: int) -> int | None:
        """Unlike in Qwen3, all layers slide or none does."""
        return self.sliding_window if self.use_sliding_window else None

    def layer(self, index: int) -> LayerSpec:
        dense = super().layer(index)
        listed = index in (self.mlp_only_layers or ())
        if listed or not self.num_experts or (index + 1) % self.decoder_sparse_step:
            return dense
        router = RouterSpec(
            self.num_experts, self.num_experts_per_tok, normalize=self.norm_topk_prob
        )
        expert = MlpSpec(self.moe_intermediate_size, module="mlp.experts")
        return replace(dense, mlp=MoeSpec(checked_router(router), expert))
