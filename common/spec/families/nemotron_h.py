"""Nemotron-H and Nemotron Nano 2 and 3: a layer is Mamba, attention, an MLP or experts, alone."""

import math
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from splitserve.common.spec.families.base import AttentionConfig, Multiplier, spelled
from splitserve.common.spec.families.parts import (
    BACKBONE,
    SigmoidRouterConfig,
    StepLimits,
    Taps,
    checked_mamba,
)
from splitserve.common.spec.model import (
    BottleneckSpec,
    LayerSpec,
    MambaSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    MtpSpec,
)

_LayerType = Literal["mamba", "linear_attention", "attention", "full_attention", "mlp", "moe"]
_Pattern = Annotated[str, Field(pattern=r"^[M*E-]+$")]
_SYMBOLS: dict[str, _LayerType] = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


class NemotronHConfig(AttentionConfig, SigmoidRouterConfig):
    """Attention rotates nothing, though some published configs carry a `rope_theta`."""

    names = BACKBONE

    layers_block_type: list[_LayerType] | None = spelled(None, "layers_block_type", "layer_types")
    hybrid_override_pattern: _Pattern = "ME*-"
    layer_norm_epsilon: Multiplier = 1e-5

    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = spelled(128, "head_dim", "attention_head_dim")
    max_position_embeddings: PositiveInt = 4096
    attention_bias: Literal[False] = False
    sliding_window: None = None

    mamba_num_heads: PositiveInt = 128
    mamba_head_dim: PositiveInt = 64
    ssm_state_size: PositiveInt = 128
    n_groups: PositiveInt = spelled(8, "mamba_n_groups", "n_groups")
    conv_kernel: Taps = spelled(4, "mamba_d_conv", "conv_kernel")
    time_step_limit: StepLimits = spelled((0, math.inf), "mamba_dt_limit", "time_step_limit")
    use_conv_bias: bool = spelled(True, "mamba_conv_bias", "use_conv_bias")
    use_bias: bool = False
    mamba_proj_bias: bool = False
    mamba_hidden_act: Literal["silu", "swish"] = "silu"

    intermediate_size: PositiveInt
    mlp_bias: bool = False
    mlp_hidden_act: Literal["relu2"] = "relu2"

    moe_intermediate_size: PositiveInt = 7688
    moe_shared_expert_intermediate_size: PositiveInt = 7688
    moe_latent_size: PositiveInt | None = None
    n_shared_experts: Literal[1] = 1
    n_routed_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2
    routed_scaling_factor: Multiplier = 1
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    block_configs: None = None  # sizes that differ from layer to layer

    num_nextn_predict_layers: NonNegativeInt = 0
    mtp_layers_block_type: list[_LayerType] | None = Field(None, min_length=1)
    mtp_hybrid_override_pattern: _Pattern = "*E"

    def spec(self) -> ModelSpec:
        layers = self._layers(self.layers_block_type, self.hybrid_override_pattern)
        if not any(layer.mixer for layer in layers):
            raise ValueError(
                "layers_block_type or hybrid_override_pattern needs a Mamba or attention layer"
            )
        return self.model(layers=layers, norm_eps=self.layer_norm_epsilon, context=self.context())

    def mtp(self) -> MtpSpec | None:
        if not self.num_nextn_predict_layers:
            return None
        layers = self._layers(self.mtp_layers_block_type, self.mtp_hybrid_override_pattern)
        return MtpSpec(
            layers,
            embedding_norm="mtp.layers.0.enorm",
            hidden_norm="mtp.layers.0.hnorm",
            projection="mtp.layers.0.eh_proj",
            final_norm=f"mtp.layers.{len(layers) - 1}.final_layernorm",
        )

    def _layers(self, types: list[_LayerType] | None, pattern: str) -> tuple[LayerSpec, ...]:
        return tuple(map(self._layer, [_SYMBOLS[s] for s in pattern] if types is None else types))

    def _layer(self, kind: _LayerType) -> LayerSpec:
        match kind:
            case "mamba" | "linear_attention":
                return LayerSpec(self._mamba(), None, mixer_norm="norm")
            case "attention" | "full_attention":
                return LayerSpec(self.attention(module="mixer"), None, mixer_norm="norm")
            case "mlp":
                return LayerSpec(None, self._mlp(self.intermediate_size, "mixer"), mlp_norm="norm")
            case "moe":
                return LayerSpec(None, self._moe(), mlp_norm="norm")

    def _mamba(self) -> MambaSpec:
        if self.mamba_proj_bias and not self.use_bias:
            raise ValueError("mamba_proj_bias needs use_bias, which gives the projections biases")
        spec = MambaSpec(
            heads=self.mamba_num_heads,
            groups=self.n_groups,
            head_dim=self.mamba_head_dim,
            state_size=self.ssm_state_size,
            taps=self.conv_kernel,
            step_limits=self.time_step_limit,
            conv_bias=self.use_conv_bias,
            projection_bias=self.use_bias,
        )
        return checked_mamba(spec, "mamba_num_heads", "n_groups")

    def _mlp(self, width: int, module: str) -> MlpSpec:
        return MlpSpec(width, self.mlp_bias, "relu_squared", module, inputs=("up_proj",))

    def _moe(self) -> MoeSpec:
        bottleneck = None
        if self.moe_latent_size:
            down, up = "mixer.fc1_latent_proj", "mixer.fc2_latent_proj"
            bottleneck = BottleneckSpec(self.moe_latent_size, self.mlp_bias, down, up)
        return MoeSpec(
            router=self.router("mixer.gate"),
            expert=replace(self._mlp(self.moe_intermediate_size, "mixer.experts"), bias=False),
            shared=self._mlp(self.moe_shared_expert_intermediate_size, "mixer.shared_experts"),
            bottleneck=bottleneck,
        )
