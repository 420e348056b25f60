"""MiniMax-M2: queries and keys normed across all heads, and sigmoid routing in every layer."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import PositiveInt, model_validator

from splitserve.common.spec.families.base import Multiplier, spelled
from splitserve.common.spec.families.mixtral import MixtralConfig
from splitserve.common.spec.model import LayerSpec, RouterSpec


class MiniMaxM2Config(MixtralConfig):
    default_theta = 5e6
    default_rotary_factor = 1.0

    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 196608
    rms_norm_eps: Multiplier = 1e-6
    num_local_experts: PositiveInt = spelled(256, "num_local_experts", "num_experts")
    num_experts_per_tok: PositiveInt = 8
    rotary_dim: PositiveInt | None = None
    # MiniMax's own code has other choices here.
    sliding_window: None = None
    attn_type_list: list[Literal[1]] | None = None
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    use_routing_bias: Literal[True] = True
    shared_intermediate_size: Literal[0] = 0

    def router(self) -> RouterSpec:
        bias = "block_sparse_moe.e_score_correction_bias"
        return replace(super().router(), scoring="sigmoid", score_bias=bias)

    def layer(self, index: int) -> LayerSpec:
        return replace(super().layer(index), mixer=self.attention(qk_norm="all"))

    @model_validator(mode="before")
    @classmethod
    def _read_rotary_dim(cls, config: dict[str, Any]) -> dict[str, Any]:
        rotated, whole = config.get("rotary_dim"), config.get("head_dim", 128)
        if not all(isinstance(width, int) and 0 < width < 2**31 for width in (rotated, whole)):
            return config
        return {"partial_rotary_factor": rotated / whole} | config
