"""Gemma 4: a tower of Gemma's own layers, on an image that keeps its shape within a budget."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from splitserve.common.spec.families.base import Multiplier
from splitserve.common.spec.towers.base import ProcessorConfig, VisionConfig
from splitserve.common.spec.vision import (
    PROJECTOR,
    TOWER,
    Dense,
    Merge,
    Norm,
    Projector,
    Size,
    Standardise,
    Tiling,
    TowerLayerNames,
    TowerSpec,
    VisionSpec,
)

_NAMES = TowerLayerNames(
    attention_norm="input_layernorm",
    qkv=tuple(f"self_attn.{part}_proj.linear" for part in "qkv"),
    attention_output="self_attn.o_proj.linear",
    mlp_norm="pre_feedforward_layernorm",
    mlp_inputs=("mlp.gate_proj.linear", "mlp.up_proj.linear"),
    mlp_output="mlp.down_proj.linear",
    output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    head_norms=("self_attn.q_norm", "self_attn.k_norm"),
)


class _Processor(ProcessorConfig):
    do_normalize: Literal[False] = False
    max_soft_tokens: PositiveInt = 280


class _Tower(BaseModel):
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 16
    num_attention_heads: PositiveInt = 12
    num_key_value_heads: PositiveInt = 12
    head_dim: PositiveInt = 64
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rms_norm_eps: Multiplier = 1e-6
    rope_parameters: dict[str, Any] | None = None
    pooling_kernel_size: PositiveInt = 3
    patch_size: PositiveInt = 16
    position_embedding_size: PositiveInt = 10240
    use_clipped_linears: bool = False
    standardize: bool = False


class Gemma4Vision(VisionConfig):
    vision_config: _Tower
    preprocessor_config: _Processor
    image_token_id: NonNegativeInt = 258880
    boi_token_id: NonNegativeInt = 255999
    eoi_token_id: NonNegativeInt = 258882

    def spec(self) -> VisionSpec:
        config, budget = self.vision_config, self.preprocessor_config.max_soft_tokens
        if budget * config.pooling_kernel_size > config.position_embedding_size:
            raise ValueError("max_soft_tokens is too large for position_embedding_size")
        is_two_way = self.text_config.use_bidirectional_attention == "vision"
        halves = (0.5, 0.5, 0.5)  # the model itself centres its pixels
        return VisionSpec(
            self._tower(),
            replace(self.preprocessor_config.pixels(), mean=halves, deviation=halves),
            self._tiling,
            self._spelling,
            token=self.image_token_id,
            placeholder=self.image_token_id,
            two_way="windows" if is_two_way else None,
            longest_run=budget * is_two_way,
            blank_token=self.text_config.pad_token_id or 0,
        )

    def _tower(self) -> TowerSpec:
        config = self.vision_config
        projector: Projector = (
            Merge(mean_scale=config.hidden_size**0.5),
            *[Standardise(f"{TOWER}.std_bias", f"{TOWER}.std_scale")] * config.standardize,
            Norm(None, "rms"),
            Dense(f"{PROJECTOR}.embedding_projection", self.text_config.hidden_size),
        )
        return TowerSpec(
            width=config.hidden_size,
            depth=config.num_hidden_layers,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            mlp_width=config.intermediate_size,
            norm_eps=config.rms_norm_eps,
            patch=config.patch_size,
            merge=config.pooling_kernel_size,
            projector=projector,
            positions="axes",
            table_side=config.position_embedding_size,
            table="patch_embedder.position_embedding_table",
            patch_module="patch_embedder.input_proj",
            names=_NAMES,
            norm="rms",
            bias=False,
            scale=1,
            rope="xy",
            rope_theta=(config.rope_parameters or {}).get("rope_theta", 100),
            clipped=config.use_clipped_linears,
        )

    @property
    def _token_side(self) -> int:
        return self.vision_config.patch_size * self.vision_config.pooling_kernel_size

    def _tiling(self, size: Size) -> Tiling:
        step, budget = self._token_side, self.preprocessor_config.max_soft_tokens
        factor = math.sqrt(budget * step**2 / math.prod(size))
        tokens = [math.floor(factor * side / step) for side in size]
        if not all(tokens):  # a strip, which is one token wide
            tokens = [min(side // min(size), budget) for side in size]
        return Tiling((Size(*(count * step for count in tokens)),))

    def _spelling(self, tiling: Tiling, text_of: Callable[[int], str]) -> str:
        run = text_of(self.image_token_id) * (math.prod(tiling.sizes[0]) // self._token_side**2)
        return f"{text_of(self.boi_token_id)}{run}{text_of(self.eoi_token_id)}"
