"""Llama 4: layers that rotate attend within chunks, and the rest see everything."""

from typing import Literal

from pydantic import FiniteFloat, NonNegativeInt, PositiveInt

from splitserve.common.spec.families.base import DecoderConfig, Multiplier
from splitserve.common.spec.families.parts import NoRopeConfig, checked_router
from splitserve.common.spec.model import (
    AttentionSpec,
    LayerSpec,
    MlpSpec,
    MoeSpec,
    QueryScaling,
    RouterSpec,
)


class Llama4Config(DecoderConfig, NoRopeConfig):
    default_theta = 5e5

    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: Multiplier = 1e-5
    attention_bias: bool = False
    use_qk_norm: bool = True
    attention_chunk_size: PositiveInt | None = 8192
    layer_types: list[Literal["full_attention", "chunked_attention"]] | None = None
    attn_temperature_tuning: bool | NonNegativeInt = True  # the first release had a 4
    floor_scale: PositiveInt = 8192
    attn_scale: FiniteFloat = 0.1

    intermediate_size_mlp: PositiveInt = 16384
    num_local_experts: PositiveInt = 16
    num_experts_per_tok: PositiveInt = 1
    moe_layers: list[int] | None = None
    interleave_moe_layer_step: PositiveInt = 1

    def layer(self, index: int) -> LayerSpec:
        has_experts = (index + 1) % self.interleave_moe_layer_step == 0
        if self.moe_layers is not None:
            has_experts = index in self.moe_layers
        dense = MlpSpec(self.intermediate_size_mlp, module="feed_forward")
        return LayerSpec(self._attention(index), self._moe() if has_experts else dense)

    def _attention(self, index: int) -> AttentionSpec:
        rotates = self.rotates(index)
        chunked = self.layer_is(index, "chunked_attention", usually=rotates)
        window = self.attention_chunk_size if chunked else None
        # The norm follows the rotation. It may as well come first, as that changes no length.
        if self.use_qk_norm and self.rope_parameters.amplitude() != 1:
            raise ValueError("use_qk_norm needs rope_parameters whose attention_factor is 1")
        scaling = QueryScaling(self.attn_scale, self.floor_scale, offset=1)
        return self.attention(
            rope=self.rope() if rotates else None,
            interleaved=True,
            window=window,
            chunked=bool(window),
            qk_norm="weightless" if rotates and self.use_qk_norm else None,
            query_scaling=scaling if self.attn_temperature_tuning and not rotates else None,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )

    def _moe(self) -> MoeSpec:
        experts, top_k = self.num_local_experts, self.num_experts_per_tok
        router = RouterSpec(
            experts, top_k, "sigmoid", normalize=False, module="feed_forward.router"
        )
        return MoeSpec(
            checked_router(router),
            MlpSpec(self.intermediate_size, module="feed_forward.experts"),
            shared=MlpSpec(self.intermediate_size, module="feed_forward.shared_expert"),
            weighs_inputs=True,
            transposed=True,
        )
