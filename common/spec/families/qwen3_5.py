"""Qwen3.5 and 3.6: mostly Gated DeltaNet, with gated attention in every few layers."""

from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt

from splitserve.common.spec.families.base import DecoderConfig, spelled
from splitserve.common.spec.families.parts import Taps
from splitserve.common.spec.model import (
    AttentionSpec,
    DeltaNetSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    MtpSpec,
)


class Qwen35Config(DecoderConfig):
    default_rotary_factor = 0.25
    interleaved_projections: ClassVar[bool] = False

    max_position_embeddings: PositiveInt = 32768
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: PositiveInt = 4

    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    attention_bias: bool = False
    attn_output_gate: Literal[True] = True

    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: Taps = 4
    output_gate_type: Literal["silu", "swish"] = "silu"  # of the DeltaNet

    # Qwen3-Next has such a layer, and no key for it.
    mtp_num_hidden_layers: NonNegativeInt = spelled(
        1, "mtp_num_hidden_layers", "num_nextn_predict_layers"
    )
    mtp_use_dedicated_embeddings: Literal[False] = False

    def spec(self) -> ModelSpec:
        return replace(super().spec(), norm_offset=1.0)

    def layer(self, index: int) -> LayerSpec:
        usually = (index + 1) % self.full_attention_interval == 0
        attends = self.layer_is(index, "full_attention", usually=usually)
        return LayerSpec(self.gated_attention() if attends else self._delta_net(), self.mlp(index))

    def mtp(self) -> MtpSpec | None:
        if not self.mtp_num_hidden_layers:
            return None
        return MtpSpec(
            layers=(LayerSpec(self.gated_attention(), self.mlp(0)),),
            embedding_norm="mtp.pre_fc_norm_embedding",
            hidden_norm="mtp.pre_fc_norm_hidden",
            projection="mtp.fc",
            final_norm="mtp.norm",
        )

    def mlp(self, index: int) -> MlpSpec | MoeSpec:
        return MlpSpec(self.intermediate_size)

    def gated_attention(self) -> AttentionSpec:
        bias = self.attention_bias
        return self.attention(qkv_bias=bias, output_bias=bias, qk_norm="head", gated=True)

    def _delta_net(self) -> DeltaNetSpec:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
        return DeltaNetSpec(
            value_heads=self.linear_num_value_heads,
            key_heads=self.linear_num_key_heads,
            value_dim=self.linear_value_head_dim,
            key_dim=self.linear_key_head_dim,
            taps=self.linear_conv_kernel_dim,
            interleaved=self.interleaved_projections,
        )
