"""FP8 matrices with a scale for each block, each output or the whole tensor."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from splitserve.common.checkpoint.weight_formats.grids import ALL, Grid
from splitserve.common.checkpoint.weight_formats.schemes import (
    E8M0,
    Scheme,
    SchemeFormat,
    fp4_codes,
    fp8_scheme,
)

Side = Annotated[int, Field(gt=0, lt=ALL)]  # of a block
_USUAL_BLOCK = 128, 128  # what `transformers` assumes if the config is silent

# DeepSeek-V4 keeps its routed experts in MXFP4, two codes to a signed byte.
ExpertDtype = Literal["fp8", "fp4"]
FP4_EXPERTS = Scheme(
    "fp4", replace(fp4_codes("weight"), dtypes=("I8", "U8")), Grid("weight_scale_inv", E8M0, 1, 32)
)


class Fp8(SchemeFormat, frozen=True):
    method = "fp8"

    weight_block_size: tuple[Side, Side] | None = None
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    expert_dtype: ExpertDtype = "fp8"
    weight_scale_semantics: None = None  # GPTQModel's scales have the same name, and divide

    @classmethod
    def is_declared(cls, key: str, details: dict[str, Any]) -> bool:
        return details.get("quant_method") in ("fp8", "fbgemm_fp8") and not details.get(
            "quant_algo"
        )

    @property
    def name(self) -> str:
        block = "{}x{}".format(*self.weight_block_size) if self.weight_block_size else "rows"
        return f"fp8-{block}" + f"+{FP4_EXPERTS.name}" * (self.expert_dtype == "fp4")

    def list_schemes(self) -> list[Scheme]:
        blocks = [(ALL, ALL), (1, ALL), _USUAL_BLOCK]
        # Both multiply the codes, despite the name of the first.
        return [
            fp8_scheme(*block, scales)
            for scales in ("weight_scale_inv", "weight_scale")
            for block in ([self.weight_block_size] if self.weight_block_size else blocks)
        ] + [FP4_EXPERTS] * (self.expert_dtype == "fp4")
