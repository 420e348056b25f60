"""Qwen3-MoE: Qwen3 with a mixture of experts in all or some layers."""

from dataclasses import replace

from pydantic import NonNegativeInt, PositiveInt

from splitserve.common.spec.families.base import spelled
from splitserve.common.spec.families.parts import QwenExpertsConfig
from splitserve.common.spec.families.qwen3 import Qwen3Config
from splitserve.common.spec.model import LayerSpec


class Qwen3MoeConfig(Qwen3Config, QwenExpertsConfig):
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None
    num_experts: NonNegativeInt = spelled(128, "num_experts", "num_local_experts")
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: bool = False
    moe_intermediate_size: PositiveInt = 768

    def window(self, index: int) -> int | None:
        """Unlike in Qwen3, all layers slide or none does."""
        return self.sliding_window if self.use_sliding_window else None

    def layer(self, index: int) -> LayerSpec:
        dense = super().layer(index)
        return replace(dense, mlp=self.experts(index) or dense.mlp)
