"""Qwen2 and Qwen2.5: biases on the query, key and value projections."""

from pydantic import PositiveInt

from splitserve.common.spec.families.base import WindowedLayersConfig
from splitserve.common.spec.model import LayerSpec, MlpSpec


class Qwen2Config(WindowedLayersConfig):
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(
            self.attention(window=self.window(index), qkv_bias=True),
            MlpSpec(self.intermediate_size),
        )
