"""LFM2 and LFM2.5: gated short convolutions, with attention in some layers."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from splitserve.common.spec.families.base import DecoderConfig, Multiplier, spelled
from splitserve.common.spec.families.parts import Taps
from splitserve.common.spec.model import (
    AttentionSpec,
    LayerSpec,
    MlpSpec,
    ModelNames,
    ShortConvSpec,
)


class Lfm2Config(DecoderConfig):
    names = ModelNames(final_norm="model.embedding_norm")
    default_theta = 1e6

    tie_word_embeddings: bool = spelled(True, "tie_embedding", "tie_word_embeddings")
    max_position_embeddings: PositiveInt = 128000
    rms_norm_eps: Multiplier = spelled(1e-5, "norm_eps")
    layer_types: list[Literal["conv", "full_attention"]] | None = None
    full_attn_idxs: list[int] | None = None

    num_key_value_heads: PositiveInt | None = 8
    use_pos_enc: Literal[True] = True
    conv_taps: Taps = spelled(3, "conv_L_cache")
    conv_bias: bool = False

    intermediate_size: PositiveInt = spelled(12288, "block_ff_dim", "intermediate_size")
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Annotated[float, Field(gt=0, le=1000)] | None = 1
    block_multiple_of: PositiveInt = 256
    block_use_swiglu: Literal[True] = True

    def layer(self, index: int) -> LayerSpec:
        usually = self.full_attn_idxs is None or index in self.full_attn_idxs
        attends = self.layer_is(index, "full_attention", usually=usually)
        conv = ShortConvSpec(self.hidden_size, self.conv_taps, self.conv_bias)
        mlp = MlpSpec(self._mlp_width(), module="feed_forward", inputs=("w1", "w3"), output="w2")
        mixer = self._attention() if attends else conv
        return LayerSpec(mixer, mlp, mixer_norm="operator_norm", mlp_norm="ffn_norm")

    def _attention(self) -> AttentionSpec:
        norms = "q_layernorm", "k_layernorm"
        return self.attention(qk_norm="head", norms=norms, output="out_proj")

    def _mlp_width(self) -> int:
        width, multiplier = self.intermediate_size, self.block_ffn_dim_multiplier
        if self.block_auto_adjust_ff_dim:
            width = 2 * width // 3
            if multiplier is not None:
                width = int(multiplier * width)
                width += -width % self.block_multiple_of
        if not width:
            raise ValueError("block_ff_dim and block_ffn_dim_multiplier leave the MLP no width")
        return width
