"""FP8 matrices with a scale for each block, as DeepSeek and Qwen publish them."""

from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from splitserve.common.base.spans import Cut, Span
from splitserve.common.checkpoint.weight_formats.base import (
    FLOATS,
    ReadStored,
    Tensor,
    WeightFormat,
)


class BlockFp8(WeightFormat, frozen=True):
    """Which matrices are quantised shows in their dtype, so a list of exceptions is not needed."""

    weight_block_size: tuple[PositiveInt, PositiveInt]
    fmt: Literal["e4m3"] = "e4m3"
    activation_scheme: Literal["dynamic"] = "dynamic"

    @classmethod
    def is_declared(cls, key: str, details: dict[str, Any]) -> bool:
        is_fp8 = details.get("quant_method") == "fp8" and not details.get("quant_algo")
        return is_fp8 and key == "quantization_config" and bool(details.get("weight_block_size"))

    def read(self, stored: ReadStored, name: str, cuts: list[Cut]) -> Tensor:
        values = stored(name, cuts, (*FLOATS, "F8_E4M3") if len(cuts) > 1 else FLOATS)
        if values.itemsize > 1:
            return values
        # The part may begin and end inside a block.
        axes = list(zip(cuts, [*[1] * (len(cuts) - 2), *self.weight_block_size], strict=True))
        covering = [
            Cut(Span(cut.span.start // size, -(-cut.span.stop // size)), -(-cut.of // size))
            for cut, size in axes
        ]
        # Despite their name, the stored values are multiplied by them.
        scales = stored(f"{name}_scale_inv", covering, FLOATS).float()
        for dim, (cut, size) in reversed(list(enumerate(axes))):
            blocks = np.arange(cut.span.start, cut.span.stop) // size
            scales = scales[(slice(None),) * dim + (blocks - blocks[0],)]
        return values.float().mul_(scales)
