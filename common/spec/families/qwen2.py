"""Qwen2 and Qwen2.5: biases on the query, key and value projections."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from splitserve.common.spec.families.base import DecoderConfig
from splitserve.common.spec.model import LayerSpec, MlpSpec


class Qwen2Config(DecoderConfig):
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096
    max_window_layers: NonNegativeInt = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def window(self, index: int) -> int | None:
        """Some layers slide, and others see everything."""
        slides = self.layer_is(index, "sliding_attention", usually=index >= self.max_window_layers)
        return self.sliding_window if slides and self.use_sliding_window else None

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(
            self.attention(window=self.window(index), qkv_bias=True),
            MlpSpec(self.intermediate_size),
        )
