"""The blocks of a GGUF file. The config that is derived from its header declares this format."""

import pkgutil
from typing import Any

from splitserve.common.base.spans import Cut
from splitserve.common.checkpoint.weight_formats.base import StoredModule, WeightFormat
from splitserve.kernels.quantised import Quantised

BLOCK_TYPES = "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4"
_PARSER = "splitserve.common.checkpoint.gguf.blocks:parse_blocks"  # by name, as it needs torch


class Gguf(WeightFormat, frozen=True):
    types: tuple[str, ...]

    @classmethod
    def is_declared(cls, key: str, details: dict[str, Any]) -> bool:
        return details.get("quant_method") == "gguf"

    @property
    def name(self) -> str:
        return "-".join(["gguf", *self.types]).lower()

    def holds(self, module: StoredModule) -> bool:
        return module.dtype("weight") in BLOCK_TYPES

    def read(self, module: StoredModule, outputs: Cut, inputs: Cut) -> Quantised:
        *_, blocks, block_bytes = module.shape("weight") or []
        size = inputs.of // blocks
        data = module.read("weight", [outputs, inputs.covering(size), block_bytes], BLOCK_TYPES)
        matrix: Quantised = pkgutil.resolve_name(_PARSER)(module.dtype("weight"), data)
        return matrix.keep(inputs.span.start % size, len(inputs))
