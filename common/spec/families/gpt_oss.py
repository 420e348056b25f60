"""gpt-oss: attention sinks, a window in every other layer, and clamped experts with biases."""

from typing import ClassVar, Literal

from pydantic import PositiveInt

from splitserve.common.spec.families.base import DecoderConfig, Multiplier, spelled
from splitserve.common.spec.families.parts import checked_router
from splitserve.common.spec.model import LayerSpec, MlpSpec, MoeSpec, RouterSpec
from splitserve.kernels.glu import Glu


class GptOssConfig(DecoderConfig):
    default_theta = 150000
    default_rope: ClassVar = {
        "rope_type": "yarn",
        "factor": 32,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    }

    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 64
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: Multiplier = 1e-5
    attention_bias: bool = True
    sliding_window: PositiveInt = 128
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    num_local_experts: PositiveInt = spelled(128, "num_local_experts", "num_experts")
    num_experts_per_tok: PositiveInt = 4
    swiglu_alpha: Multiplier = 1.702
    swiglu_limit: Multiplier = 7

    def layer(self, index: int) -> LayerSpec:
        slides = self.layer_is(index, "sliding_attention", usually=index % 2 == 0)
        attention = self.attention(
            sinks=True,
            window=self.sliding_window if slides else None,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )
        router = RouterSpec(
            self.num_local_experts, self.num_experts_per_tok, module="mlp.router", logit_bias=True
        )
        unit = Glu(slope=self.swiglu_alpha, limit=self.swiglu_limit, offset=1.0)
        expert = MlpSpec(self.intermediate_size, bias=True, activation=unit, module="mlp.experts")
        return LayerSpec(
            attention, MoeSpec(checked_router(router), expert, transposed=True, interleaved=True)
        )
