"""Granite 4: Mamba or attention in each layer, then a shared MLP and perhaps experts."""

import math
from dataclasses import replace
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from splitserve.common.spec.families.base import DecoderConfig, Multiplier, spelled
from splitserve.common.spec.families.parts import StepLimits, Taps, checked_mamba, checked_router
from splitserve.common.spec.model import (
    AttentionSpec,
    LayerSpec,
    MambaSpec,
    MlpSpec,
    ModelNames,
    ModelSpec,
    MoeSpec,
    RouterSpec,
)
from splitserve.common.spec.rope import Rope

_LayerType = Literal["mamba", "linear_attention", "attention", "full_attention"]
_NAMES = ModelNames(
    aliases=(
        (r"\.experts\.gate_up_proj\.", ".input_linear."),
        (r"\.experts\.down_proj\.", ".output_linear."),
        (r"\.router\.weight$", ".router.layer.weight"),
    )
)


class GraniteMoeHybridConfig(DecoderConfig):
    names = _NAMES

    max_position_embeddings: PositiveInt = 2048
    layer_types: list[_LayerType] | None = spelled(None, "layer_types", "layers_block_type")
    position_embedding_type: Literal["rope", "nope"] | None = None
    attention_bias: bool = False
    normalization_function: Literal["rmsnorm"] = "rmsnorm"

    embedding_multiplier: Multiplier = 1
    attention_multiplier: Multiplier = 1
    residual_multiplier: Multiplier = 1
    logits_scaling: Multiplier = 1

    mamba_n_heads: PositiveInt = 128
    mamba_d_head: PositiveInt | Literal["auto"] = "auto"
    mamba_expand: PositiveInt = 2
    mamba_n_groups: PositiveInt = 1
    mamba_d_state: PositiveInt = 256
    mamba_d_conv: Taps = 4
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: StepLimits = (0, math.inf)

    shared_intermediate_size: PositiveInt = 1024
    num_local_experts: NonNegativeInt = 8
    num_experts_per_tok: NonNegativeInt = 2

    def rope(self) -> Rope | None:
        return self.rope_parameters if self.position_embedding_type == "rope" else None

    def layer(self, index: int) -> LayerSpec:
        recurs = self.layer_is(index, "mamba", "linear_attention", usually=True)
        mixer = self._mamba() if recurs else self._attention()
        shared = _mlp(self.shared_intermediate_size, "shared_mlp")
        if not self.num_local_experts:
            return LayerSpec(mixer, shared)
        router = RouterSpec(
            self.num_local_experts, self.num_experts_per_tok, module="block_sparse_moe.router.layer"
        )
        expert = _mlp(self.intermediate_size, "block_sparse_moe")
        return LayerSpec(mixer, MoeSpec(checked_router(router), expert, shared))

    def spec(self) -> ModelSpec:
        return replace(
            super().spec(),
            embedding_scale=self.embedding_multiplier,
            branch_scale=self.residual_multiplier,
            logit_scale=1 / self.logits_scaling,
        )

    def _attention(self) -> AttentionSpec:
        bias = self.attention_bias
        return self.attention(scale=self.attention_multiplier, qkv_bias=bias, output_bias=bias)

    def _mamba(self) -> MambaSpec:
        head_dim, rest = divmod(self.mamba_expand * self.hidden_size, self.mamba_n_heads)
        if rest or self.mamba_d_head not in ("auto", head_dim):
            raise ValueError("mamba_n_heads * mamba_d_head must equal mamba_expand * hidden_size")
        spec = MambaSpec(
            heads=self.mamba_n_heads,
            groups=self.mamba_n_groups,
            head_dim=head_dim,
            state_size=self.mamba_d_state,
            taps=self.mamba_d_conv,
            step_limits=self.time_step_limit,
            conv_bias=self.mamba_conv_bias,
            projection_bias=self.mamba_proj_bias,
            module="mamba",
        )
        return checked_mamba(spec, "mamba_n_heads", "mamba_n_groups")


def _mlp(width: int, module: str) -> MlpSpec:
    return MlpSpec(width, module=module, inputs=("input_linear",), output="output_linear")
