"""Phi-3 to Phi-4: fused projections, and perhaps LongRoPE on a part of each head."""

from typing import Any, Literal

from pydantic import PositiveInt, model_validator

from splitserve.common.spec.families.base import DecoderConfig, Multiplier
from splitserve.common.spec.model import LayerSpec, MlpSpec


class Phi3Config(DecoderConfig):
    default_rotary_factor = 1

    max_position_embeddings: PositiveInt = 4096
    rms_norm_eps: Multiplier = 1e-5
    sliding_window: PositiveInt | None = None
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    lm_head_bias: Literal[False] = False

    def layer(self, index: int) -> LayerSpec:
        # Most published windows are wider than the context, and so hide nothing.
        slides = self.sliding_window and self.sliding_window < self.context()
        return LayerSpec(
            self.attention(window=self.sliding_window if slides else None, fused="qkv_proj"),
            MlpSpec(self.intermediate_size, inputs=("gate_up_proj",)),
        )

    @model_validator(mode="before")
    @classmethod
    def _read_older_longrope(cls, config: dict[str, Any]) -> dict[str, Any]:
        rope = config.get("rope_scaling") or config.get("rope_parameters")
        if isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in ("su", "yarn"):
            config = config | {"rope_scaling": rope | {"rope_type": "longrope"}}
        return {"original_max_position_embeddings": 4096} | config
