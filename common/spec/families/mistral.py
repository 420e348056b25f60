"""Mistral: one sliding window, if any, in every layer."""

from pydantic import PositiveInt

from splitserve.common.spec.families.base import DecoderConfig
from splitserve.common.spec.model import LayerSpec, MlpSpec


class MistralConfig(DecoderConfig):
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    sliding_window: PositiveInt | None = 4096
    # With this key the checkpoint is a Ministral, whose layers alternate.
    layer_types: None = None

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(
            self.attention(window=self.sliding_window), MlpSpec(self.intermediate_size)
        )
