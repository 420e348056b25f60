"""Idefics3 and SmolVLM: SigLIP on square tiles, whose patches are shuffled into tokens."""

import math
from collections.abc import Callable

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from splitserve.common.spec.towers.base import LANCZOS, ProcessorConfig, SiglipConfig, VisionConfig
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

_LONGEST_EDGE = 4096
_FENCE = "<fake_token_around_image>"


class _Edge(BaseModel):
    longest_edge: PositiveInt


class _Processor(ProcessorConfig):
    resample: int = LANCZOS
    size: _Edge = _Edge(longest_edge=4 * 364)
    max_image_size: _Edge = _Edge(longest_edge=364)
    do_image_splitting: bool = True


class _Tower(SiglipConfig):
    hidden_size: PositiveInt = 1152
    num_attention_heads: PositiveInt = 16
    patch_size: PositiveInt = 32


class Idefics3Vision(VisionConfig):
    vision_config: _Tower
    preprocessor_config: _Processor
    image_token_id: NonNegativeInt = 128257
    scale_factor: PositiveInt = 2

    def spec(self) -> VisionSpec:
        processor = self.preprocessor_config
        if processor.max_image_size.longest_edge % self._token_side:
            raise ValueError("max_image_size must be a multiple of patch_size * scale_factor")
        if processor.size.longest_edge > _LONGEST_EDGE:
            raise ValueError(f"size must be at most {_LONGEST_EDGE}")
        projection = Dense(f"{PROJECTOR}.modality_projection.proj", self.text_config.hidden_size)
        projector = Norm(f"{TOWER}.post_layernorm"), Merge(), projection
        tower = self.vision_config.tower(self.scale_factor, projector, "buckets")
        token = self.image_token_id
        return VisionSpec(tower, processor.pixels(), self._tiling, self._spelling, token, token)

    @property
    def _token_side(self) -> int:
        return self.vision_config.patch_size * self.scale_factor

    def _tiling(self, size: Size) -> Tiling:
        processor = self.preprocessor_config
        side = processor.max_image_size.longest_edge
        first = _stretched(size, processor.size.longest_edge, multiple=2)
        if not processor.do_image_splitting:
            return Tiling((first, Size(side, side)))
        whole_tiles = _stretched(first, math.ceil(max(first) / side) * side, multiple=side)
        return Tiling((first, whole_tiles), side * (max(whole_tiles) > side))

    def _spelling(self, tiling: Tiling, text_of: Callable[[int], str]) -> str:
        run = text_of(self.image_token_id) * (tiling.tiles[0].width // self._token_side) ** 2
        whole = f"{_FENCE}<global-img>{run}{_FENCE}"
        if not tiling.tile:
            return whole
        columns, rows = (range(1, 1 + pixels // tiling.tile) for pixels in tiling.sizes[-1])
        lines = ("".join(f"{_FENCE}<row_{r}_col_{c}>{run}" for c in columns) for r in rows)
        return "\n".join([*lines, "", whole])


def _stretched(size: Size, longest: int, multiple: int) -> Size:
    """The shorter side is rounded down to a pixel, and then up to the multiple."""
    ratio = size.width / size.height
    shorter = int(longest / ratio if ratio >= 1 else longest * ratio)
    shorter = max(1, shorter + -shorter % multiple)
    return Size(longest, shorter) if ratio >= 1 else Size(shorter, longest)
