"""Llama 1 to 3.3, and the models that share its architecture, such as SmolLM2."""

from pydantic import PositiveInt

from splitserve.common.spec.families.base import DecoderConfig
from splitserve.common.spec.model import LayerSpec, MlpSpec


class LlamaConfig(DecoderConfig):
    max_position_embeddings: PositiveInt = 2048
    attention_bias: bool = False
    mlp_bias: bool = False

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(
            self.attention(qkv_bias=self.attention_bias, output_bias=self.attention_bias),
            MlpSpec(self.intermediate_size, bias=self.mlp_bias),
        )
