"""The text models of Qwen3-VL. Without an image they are Qwen3 and Qwen3-MoE, with no windows."""

from dataclasses import replace
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from splitserve.common.spec.families.base import spelled
from splitserve.common.spec.families.qwen3 import Qwen3Config
from splitserve.common.spec.families.qwen3_moe import Qwen3MoeConfig
from splitserve.common.spec.model import LayerSpec, MoeSpec


class Qwen3VlTextConfig(Qwen3Config):
    default_theta = 5e5

    max_position_embeddings: PositiveInt = 128000
    use_sliding_window: Literal[False] = False


class Qwen3VlMoeTextConfig(Qwen3VlTextConfig, Qwen3MoeConfig):
    tie_word_embeddings: bool = True
    num_key_value_heads: PositiveInt | None = 16
    head_dim: PositiveInt | None = None
    num_experts: NonNegativeInt = spelled(60, "num_experts", "num_local_experts")
    num_experts_per_tok: PositiveInt = 4
    norm_topk_prob: Literal[True] = True
    moe_intermediate_size: PositiveInt = 1408

    def layer(self, index: int) -> LayerSpec:
        layer = super().layer(index)
        if isinstance(layer.mlp, MoeSpec):
            return replace(layer, mlp=replace(layer.mlp, transposed=True))
        return layer
