"""Gemma 2: norms around every branch, GELU, soft caps, and windows in some layers."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import PositiveInt

from splitserve.common.spec.families.base import DecoderConfig, Multiplier
from splitserve.common.spec.model import AttentionSpec, LayerSpec, MlpSpec, ModelSpec
from splitserve.kernels.glu import GEGLU


class GemmaConfig(DecoderConfig):
    """What the generations share. Published configs leave out keys that have their default."""

    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 26
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    sliding_window: PositiveInt | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    sliding_window_pattern: PositiveInt = 6
    final_logit_softcapping: Multiplier | None = None
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    hidden_act: Any = None  # some configs carry it, and nothing reads it
    use_bidirectional_attention: Literal[False, "vision"] | None = None  # the second, in images

    def slides(self, index: int) -> bool:
        usually = (index + 1) % self.sliding_window_pattern != 0
        return self.layer_is(index, "sliding_attention", usually=usually)

    def layer_attention(self, index: int, **options: Any) -> AttentionSpec:
        window, bias = self.sliding_window if self.slides(index) else None, self.attention_bias
        return self.attention(window=window, qkv_bias=bias, output_bias=bias, **options)

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(
            self.layer_attention(index),
            MlpSpec(self.intermediate_size, activation=GEGLU),
            mixer_output_norm="post_attention_layernorm",
            mlp_norm="pre_feedforward_layernorm",
            mlp_output_norm="post_feedforward_layernorm",
        )

    def spec(self) -> ModelSpec:
        return replace(
            super().spec(),
            embedding_scale=self.hidden_size**0.5,
            logit_cap=self.final_logit_softcapping,
            norm_offset=1,
        )


class Gemma2Config(GemmaConfig):
    vocab_size: PositiveInt = 256000
    max_position_embeddings: PositiveInt = 8192
    sliding_window_pattern: Literal[2] = 2
    query_pre_attn_scalar: Multiplier = 256
    attn_logit_softcapping: Multiplier | None = 50
    final_logit_softcapping: Multiplier | None = 30

    def layer_attention(self, index: int, **options: Any) -> AttentionSpec:
        scale, cap = self.query_pre_attn_scalar**-0.5, self.attn_logit_softcapping
        return super().layer_attention(index, scale=scale, score_cap=cap, **options)
