"""Gemma 3: SigLIP on one square, pooled to a fixed number of tokens that all see each other."""

import math
from collections.abc import Callable
from typing import Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from splitserve.common.spec.families.base import spelled
from splitserve.common.spec.towers.base import BILINEAR, ProcessorConfig, SiglipConfig, VisionConfig
from splitserve.common.spec.vision import (
    PROJECTOR,
    TOWER,
    Dense,
    Merge,
    Norm,
    Size,
    Tiling,
    VisionSpec,
)


class _Square(BaseModel):
    height: PositiveInt = 224
    width: PositiveInt = 224


class _Processor(ProcessorConfig):
    resample: int = BILINEAR
    size: _Square = _Square()
    do_pan_and_scan: Literal[False] = False


class Gemma3Vision(VisionConfig):
    vision_config: SiglipConfig
    preprocessor_config: _Processor
    mm_tokens_per_image: PositiveInt = 256
    image_token_index: NonNegativeInt = spelled(262144, "image_token_index", "image_token_id")
    boi_token_index: NonNegativeInt = spelled(255999, "boi_token_index", "boi_token_id")
    eoi_token_index: NonNegativeInt = spelled(256000, "eoi_token_index", "eoi_token_id")

    def spec(self) -> VisionSpec:
        config, size = self.vision_config, self.preprocessor_config.size
        merge, rest = divmod(
            config.image_size, config.patch_size * math.isqrt(self.mm_tokens_per_image)
        )
        if rest or not size.height == size.width == config.image_size:
            raise ValueError("size must be image_size, and hold mm_tokens_per_image whole tokens")
        width = self.text_config.hidden_size
        projector = (
            Norm(f"{TOWER}.post_layernorm"),
            Merge(mean_scale=1),
            Norm(f"{PROJECTOR}.mm_soft_emb_norm", "rms", offset=1),
            Dense(f"{PROJECTOR}.mm_input_projection_weight", width, transposed=True),
        )
        return VisionSpec(
            config.tower(merge, projector, "same"),
            self.preprocessor_config.pixels(),
            lambda _: Tiling((Size(size.width, size.height),)),
            self._spelling,
            token=self.image_token_index,
            placeholder=self.boi_token_index,
            two_way="all",
            longest_run=self.mm_tokens_per_image,
        )

    def _spelling(self, tiling: Tiling, text_of: Callable[[int], str]) -> str:
        run = text_of(self.image_token_index) * self.mm_tokens_per_image
        return f"\n\n{text_of(self.boi_token_index)}{run}{text_of(self.eoi_token_index)}\n\n"
