"""Qwen3-VL and Qwen3.5: an image keeps about its size, and its tokens turn with two more axes."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from splitserve.common.spec.towers.base import Deviations, Means, ProcessorConfig, VisionConfig
from splitserve.common.spec.vision import (
    TOWER,
    Dense,
    Merge,
    Norm,
    Projector,
    Size,
    Tiling,
    TowerLayerNames,
    TowerSpec,
    VisionSpec,
)

_LONGEST_RATIO = 200
_NAMES = TowerLayerNames(
    "norm1", ("attn.qkv",), "attn.proj", "norm2", ("mlp.linear_fc1",), "mlp.linear_fc2"
)


class _Area(BaseModel):
    shortest_edge: PositiveInt = 56 * 56
    longest_edge: PositiveInt = 28 * 28 * 1280


class _Processor(ProcessorConfig):
    image_mean: Means = (0.48145466, 0.4578275, 0.40821073)
    image_std: Deviations = (0.26862954, 0.26130258, 0.27577711)
    size: _Area = _Area()
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None


class _Tower(BaseModel):
    depth: PositiveInt = 27
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 4304
    num_heads: PositiveInt = 16
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    in_channels: Literal[3] = 3
    patch_size: PositiveInt = 16
    spatial_merge_size: PositiveInt = 2
    temporal_patch_size: PositiveInt = 2
    num_position_embeddings: PositiveInt = 2304
    deepstack_visual_indexes: list[NonNegativeInt] = [8, 16, 24]
    rope_parameters: dict[str, Any] | None = None


class Qwen3VlVision(VisionConfig):
    default_sections: ClassVar[tuple[int, ...]] = (24, 20, 20)
    has_deep_stack: ClassVar[bool] = True

    vision_config: _Tower
    preprocessor_config: _Processor
    image_token_id: NonNegativeInt = 151655
    vision_start_token_id: NonNegativeInt = 151652
    vision_end_token_id: NonNegativeInt = 151653

    def spec(self) -> VisionSpec:
        rope = self.text_config.rope_scaling or self.text_config.rope_parameters or {}
        sections = tuple(rope.get("mrope_section") or self.default_sections)
        if len(sections) != 3 or rope.get("mrope_interleaved") is False:
            raise ValueError("mrope_section must have three entries, and be interleaved")
        return VisionSpec(
            self._tower(),
            self.preprocessor_config.pixels(),
            self._tiling,
            self._spelling,
            token=self.image_token_id,
            placeholder=self.image_token_id,
            around=(self.vision_start_token_id, self.vision_end_token_id),
            rope_sections=sections,
        )

    def _tower(self) -> TowerSpec:
        config = self.vision_config
        tapped = [n for n in config.deepstack_visual_indexes if n < config.depth]
        taps = (
            (layer, self._merger(f"deepstack_merger_list.{number}", is_deep=True))
            for number, layer in enumerate(tapped * self.has_deep_stack)
        )
        return TowerSpec(
            width=config.hidden_size,
            depth=config.depth,
            heads=config.num_heads,
            kv_heads=config.num_heads,
            head_dim=config.hidden_size // config.num_heads,
            mlp_width=config.intermediate_size,
            norm_eps=1e-6,
            patch=config.patch_size,
            merge=config.spatial_merge_size,
            projector=self._merger("merger", is_deep=False),
            positions="interpolated",
            table_side=math.isqrt(config.num_position_embeddings),
            table="pos_embed.weight",
            patch_module="patch_embed.proj",
            patch_axes=(3, config.temporal_patch_size, config.patch_size, config.patch_size),
            layers="blocks",
            names=_NAMES,
            rope="yx",
            rope_theta=(config.rope_parameters or {}).get("rope_theta", 10000),
            taps=tuple(taps),
        )

    def _merger(self, name: str, is_deep: bool) -> Projector:
        config, module = self.vision_config, f"{TOWER}.{name}"
        norm, merged = Norm(f"{module}.norm"), config.hidden_size * config.spatial_merge_size**2
        return (
            *((Merge(), norm) if is_deep else (norm, Merge())),
            Dense(f"{module}.linear_fc1", merged, bias=True, gelu=True),
            Dense(f"{module}.linear_fc2", self.text_config.hidden_size, bias=True),
        )

    @property
    def _token_side(self) -> int:
        return self.vision_config.patch_size * self.vision_config.spatial_merge_size

    def _tiling(self, size: Size) -> Tiling:
        if max(size) > _LONGEST_RATIO * min(size):
            raise ValueError(f"has one side over {_LONGEST_RATIO} times as long as the other")
        processor, step, area = self.preprocessor_config, self._token_side, math.prod(size)
        least = processor.min_pixels or processor.size.shortest_edge
        most = processor.max_pixels or processor.size.longest_edge
        tokens = [round(side / step) for side in size]
        if math.prod(tokens) * step**2 > most:
            tokens = [max(1, math.floor(side / math.sqrt(area / most) / step)) for side in size]
        elif math.prod(tokens) * step**2 < least:
            tokens = [math.ceil(side * math.sqrt(least / area) / step) for side in size]
        return Tiling((Size(*(count * step for count in tokens)),))

    def _spelling(self, tiling: Tiling, text_of: Callable[[int], str]) -> str:
        return text_of(self.image_token_id) * (math.prod(tiling.sizes[0]) // self._token_side**2)


class Qwen35Vision(Qwen3VlVision):
    default_sections = (11, 11, 10)
    has_deep_stack = False

    image_token_id: NonNegativeInt = 248056
    vision_start_token_id: NonNegativeInt = 248053
    vision_end_token_id: NonNegativeInt = 248054
