"""Gemma 3: a norm on every query and key head, and a RoPE of their own for windowed layers."""

from typing import Any, ClassVar

from pydantic import PositiveInt, model_validator

from splitserve.common.spec.families.base import Multiplier
from splitserve.common.spec.families.gemma2 import GemmaConfig
from splitserve.common.spec.families.parts import with_sliding_rope
from splitserve.common.spec.model import AttentionSpec
from splitserve.common.spec.rope import Rope


class Gemma3Config(GemmaConfig):
    default_theta = 1e6
    default_rotary_factor = 1  # but only proportional RoPE can have another
    default_ropes: ClassVar[dict[str, Any]] = {}

    vocab_size: PositiveInt = 262208
    max_position_embeddings: PositiveInt = 131072
    query_pre_attn_scalar: Multiplier = 256
    sliding_attention: Rope  # from rope_parameters, which is left with that of the other layers
    attn_logit_softcapping: None = None  # implementations differ in whether they apply it

    def layer_attention(self, index: int, **options: Any) -> AttentionSpec:
        rope = self.sliding_attention if self.slides(index) else self.rope_parameters
        options = {"scale": self.query_pre_attn_scalar**-0.5} | options
        spec = super().layer_attention(index, rope=rope, qk_norm="head", **options)
        if rope.pair_distance(spec.head_dim) != spec.head_dim // 2:
            raise ValueError("partial_rotary_factor needs the proportional rope_type")
        if rope.short_context():
            raise ValueError("this architecture cannot have the longrope rope_type")
        return spec

    @model_validator(mode="before")
    @classmethod
    def _read_both_ropes(cls, config: dict[str, Any]) -> dict[str, Any]:
        ropes = config.get("rope_parameters") or cls.default_ropes
        theta = config.get("rope_local_base_freq") or 10000
        return with_sliding_rope(config, ropes, rope_theta=theta)
