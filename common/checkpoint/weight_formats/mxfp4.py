"""MXFP4 as `transformers` saves it: stacked experts, in blocks of 32 codes with one exponent."""

from splitserve.common.checkpoint.weight_formats.grids import Grid
from splitserve.common.checkpoint.weight_formats.schemes import (
    E8M0,
    Scheme,
    SchemeFormat,
    fp4_codes,
)


class Mxfp4(SchemeFormat, frozen=True):
    method = "mxfp4"

    def list_schemes(self) -> list[Scheme]:
        codes, scales = fp4_codes("weight_blocks", run=16), Grid("weight_scales", E8M0, width=32)
        return [Scheme("fp4", codes, scales)]
