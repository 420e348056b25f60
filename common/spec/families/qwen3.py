"""Qwen3: an RMS norm on every query and key head."""

from pydantic import PositiveInt

from splitserve.common.spec.families.qwen2 import Qwen2Config
from splitserve.common.spec.model import LayerSpec, MlpSpec


class Qwen3Config(Qwen2Config):
    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    def layer(self, index: int) -> LayerSpec:
        attention = self.attention(
            window=self.window(index),
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            qk_norm="head",
        )
        return LayerSpec(attention, MlpSpec(self.intermediate_size))
