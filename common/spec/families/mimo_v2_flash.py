"""MiMo-V2-Flash: short windows with sinks, a few global layers, and values narrower than keys."""

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt, model_validator

from splitserve.common.spec.families.base import DecoderConfig, Multiplier, spelled
from splitserve.common.spec.families.parts import (
    ListedMlpsConfig,
    SigmoidRouterConfig,
    listed,
    with_sliding_rope,
)
from splitserve.common.spec.model import AttentionSpec, LayerSpec, MlpSpec, ModelNames, MtpSpec
from splitserve.common.spec.rope import DefaultRope

_MTP = "model.mtp.layers"


class MiMoV2FlashConfig(DecoderConfig, ListedMlpsConfig, SigmoidRouterConfig):
    names = ModelNames(aliases=((r"\.sinks$", ".attention_sink_bias"),))
    default_theta = 5e6
    default_rotary_factor = 0.334

    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: Multiplier = spelled(1e-5, "rms_norm_eps", "layernorm_epsilon")
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    hybrid_layer_pattern: list[bool] | None = None  # 1 for a window
    num_nextn_predict_layers: NonNegativeInt = 1  # the published config has no key for them

    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt = 192
    v_head_dim: PositiveInt = 128
    attention_bias: bool = False
    attention_value_scale: Multiplier | None = 0.707
    add_full_attention_sink_bias: bool = False

    sliding_window: PositiveInt = 129
    sliding_window_size: PositiveInt | None = None  # it leaves out a query's own position
    attention_chunk_size: PositiveInt | None = None
    sliding_attention: DefaultRope  # from rope_parameters, as in Gemma 3
    swa_num_attention_heads: PositiveInt | None = None
    swa_num_key_value_heads: PositiveInt | None = None
    swa_head_dim: PositiveInt | None = None
    swa_v_head_dim: PositiveInt | None = None
    add_swa_attention_sink_bias: bool = True

    first_k_dense_replace: NonNegativeInt = 1
    has_experts: list[bool] | None = None  # from moe_layer_freq, if that is a list
    moe_intermediate_size: PositiveInt = 2048
    n_shared_experts: Literal[0] = 0
    n_routed_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    routed_scaling_factor: Multiplier = 1
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"

    def layer(self, index: int) -> LayerSpec:
        pattern, layers = self.hybrid_layer_pattern, self.num_hidden_layers
        usually = listed(pattern, "hybrid_layer_pattern", index, layers)
        usually = index > 0 and (index + 1) % 6 != 0 if usually is None else usually
        slides = self.layer_is(index, "sliding_attention", usually=usually)
        attention = self._windowed() if slides else self._global()
        return LayerSpec(attention, self.mlp(index, self.router("mlp.gate")))

    def is_dense(self, index: int) -> bool:
        sparse = listed(self.has_experts, "moe_layer_freq", index, self.num_hidden_layers)
        return super().is_dense(index) if sparse is None or self.mlp_layer_types else not sparse

    def mtp(self) -> MtpSpec | None:
        if not self.num_nextn_predict_layers:
            return None
        mlp = MlpSpec(self.intermediate_size)
        return MtpSpec(
            layers=(LayerSpec(self._windowed(), mlp, mlp_norm="pre_mlp_layernorm"),),
            layers_module=_MTP,
            embedding_norm=f"{_MTP}.0.enorm",
            hidden_norm=f"{_MTP}.0.hnorm",
            projection=f"{_MTP}.0.eh_proj",
            final_norm=f"{_MTP}.0.final_layernorm",
            before_norm=True,
        )

    def _global(self) -> AttentionSpec:
        return self._attention(self.v_head_dim, sinks=self.add_full_attention_sink_bias)

    def _windowed(self) -> AttentionSpec:
        size = self.sliding_window_size
        if self.attention_chunk_size not in (None, size or self.sliding_window):
            raise ValueError("attention_chunk_size must equal sliding_window_size")
        return self._attention(
            self.swa_v_head_dim or self.v_head_dim,
            query_heads=self.swa_num_attention_heads or self.num_attention_heads,
            kv_heads=self.swa_num_key_value_heads or 2 * self.num_key_value_heads,
            head_dim=self.swa_head_dim or self.head_dim,
            rope=self.sliding_attention,
            window=size + 1 if size else self.sliding_window,
            sinks=self.add_swa_attention_sink_bias,
        )

    def _attention(self, value_dim: int, **options: Any) -> AttentionSpec:
        spec = self.attention(
            value_dim=value_dim,
            value_scale=self.attention_value_scale or 1.0,
            qkv_bias=self.attention_bias,
            sinks_name="attention_sink_bias",
            blocks_by_head=True,
            **options,
        )
        if value_dim > spec.head_dim:
            raise ValueError("v_head_dim must not exceed head_dim")
        return spec

    @model_validator(mode="before")
    @classmethod
    def _read_published_keys(cls, config: dict[str, Any]) -> dict[str, Any]:
        unset = [
            key for key in ("n_shared_experts", "routed_scaling_factor") if not config.get(key)
        ]
        config = {key: value for key, value in config.items() if key not in unset}
        if isinstance(config.get("moe_layer_freq"), list):
            config["has_experts"] = config.pop("moe_layer_freq")
        return with_sliding_rope(
            config,
            config.get("rope_parameters") or {},
            rope_theta=config.get("swa_rope_theta") or 10000,
            partial_rotary_factor=config.get("partial_rotary_factor") or cls.default_rotary_factor,
        )
