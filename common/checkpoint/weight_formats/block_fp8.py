"""FP8 matrices with a scale for each block, as DeepSeek and Qwen publish them."""

from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from splitserve.common.base.spans import Cut
from splitserve.common.checkpoint.weight_formats.base import FLOATS, StoredModule, WeightFormat
from splitserve.kernels.quantised import Factor, Quantised


class BlockFp8(WeightFormat, frozen=True):
    """Which matrices are quantised shows in their dtype, so a list of exceptions is not needed."""

    weight_block_size: tuple[PositiveInt, PositiveInt]
    fmt: Literal["e4m3"] = "e4m3"
    activation_scheme: Literal["dynamic"] = "dynamic"

    @classmethod
    def is_declared(cls, key: str, details: dict[str, Any]) -> bool:
        is_fp8 = details.get("quant_method") == "fp8" and not details.get("quant_algo")
        return is_fp8 and key == "quantization_config" and bool(details.get("weight_block_size"))

    @property
    def name(self) -> str:
        return "fp8"

    def holds(self, module: StoredModule) -> bool:
        return module.dtype("weight") == "F8_E4M3"

    def read(self, module: StoredModule, outputs: Cut, inputs: Cut) -> Quantised:
        height, width = self.weight_block_size
        columns = inputs.widened(width)
        codes = module.read("weight", [outputs, columns], ["F8_E4M3"])
        # Despite their name, the stored values are multiplied by them.
        blocks = [outputs.covering(height), inputs.covering(width)]
        scales = module.read("weight_scale_inv", blocks, FLOATS)
        rows = np.arange(outputs.span.start, outputs.span.stop) // height - blocks[0].span.start
        as_bytes = codes.new_empty(0).byte().dtype
        matrix = Quantised("fp8", codes.view(as_bytes), (Factor(scales[rows], width),))
        return matrix.keep(inputs.span.start - columns.span.start, len(inputs))
