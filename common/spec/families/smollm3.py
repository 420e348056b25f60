"""SmolLM3: Llama, with some layers that rotate nothing."""

from typing import Literal

from pydantic import PositiveInt

from splitserve.common.spec.families.llama import LlamaConfig
from splitserve.common.spec.families.parts import NoRopeConfig
from splitserve.common.spec.model import LayerSpec, MlpSpec


class SmolLM3Config(LlamaConfig, NoRopeConfig):
    default_theta = 2e6

    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32768
    tie_word_embeddings: bool = True
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def layer(self, index: int) -> LayerSpec:
        rotates = self.rotates(index)
        usually = self.use_sliding_window and not rotates
        slides = self.layer_is(index, "sliding_attention", usually=usually)
        attention = self.attention(
            rope=self.rope() if rotates else None,
            window=self.sliding_window if slides else None,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )
        return LayerSpec(attention, MlpSpec(self.intermediate_size, bias=self.mlp_bias))
