"""NVIDIA's ModelOpt, which names an algorithm for the whole model or for each layer."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from splitserve.common.checkpoint.weight_formats.base import FLOATS
from splitserve.common.checkpoint.weight_formats.fp8 import FP4_EXPERTS, ExpertDtype, Side
from splitserve.common.checkpoint.weight_formats.grids import ALL, Grid
from splitserve.common.checkpoint.weight_formats.schemes import (
    E4M3,
    E8M0,
    GroupWidth,
    Scheme,
    SchemeFormat,
    fp4_codes,
    fp8_scheme,
)

# The others scale or correct a layer's inputs (AWQ, SmoothQuant, SVDQuant), or have other codes.
_Algorithm = Literal[
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
    "MXFP8",
    "NVFP4",
    "W4A16_NVFP4",
    "W4A8_NVFP4_FP8",
    "MXFP4",
    "W4A16_MXFP4",
    "W4A8_MXFP4_FP8",
    "W8A16",
]


class _Layer(BaseModel, frozen=True):
    quant_algo: _Algorithm
    group_size: GroupWidth | None = None
    pre_quant_scale: Literal[False] | None = None


class ModelOpt(SchemeFormat, frozen=True):
    method = "modelopt"

    quant_algo: Literal[_Algorithm, "MIXED_PRECISION"] | None = None  # None: only the KV cache
    group_size: GroupWidth | None = None
    pre_quant_scale: Literal[False] | None = None
    quantized_layers: dict[str, _Layer] = Field(default_factory=dict)
    weight_block_size: tuple[Side, Side] | None = None  # of layers kept from an FP8 checkpoint
    expert_dtype: ExpertDtype = "fp8"  # likewise

    @classmethod
    def is_declared(cls, key: str, details: dict[str, Any]) -> bool:
        method = details.get("quant_method")
        has_algorithm = method in (None, "fp8") and bool(details.get("quant_algo"))
        return has_algorithm or str(method).startswith(cls.method)

    def list_schemes(self) -> list[Scheme]:
        settings = {
            (layer.quant_algo, layer.group_size) for layer in self.quantized_layers.values()
        }
        if self.quant_algo and self.quant_algo != "MIXED_PRECISION":
            settings.add((self.quant_algo, self.group_size))
        schemes = [_scheme(*one) for one in sorted(settings, key=str)]
        if self.weight_block_size:
            schemes.append(fp8_scheme(*self.weight_block_size, "weight_scale_inv"))
        return schemes + [FP4_EXPERTS] * (self.expert_dtype == "fp4")

    @model_validator(mode="after")
    def _names_its_algorithms(self) -> Self:
        if self.quant_algo == "MIXED_PRECISION" and not self.quantized_layers:
            raise ValueError("MIXED_PRECISION needs quantized_layers")
        return self


def _scheme(algorithm: _Algorithm, group: int | None) -> Scheme:
    match algorithm:
        case "FP8":
            return fp8_scheme(ALL, ALL)
        case "FP8_PER_CHANNEL_PER_TOKEN":
            return fp8_scheme(1, ALL)
        case "FP8_PB_WO":
            return fp8_scheme(group or 128, group or 128)
        case "MXFP8":
            return fp8_scheme(1, group or 32)
        case "NVFP4" | "W4A16_NVFP4" | "W4A8_NVFP4_FP8":
            scales = Grid("weight_scale", E4M3, width=group or 16)
            unit = Grid("weight_scale_2", FLOATS, ALL, ALL)
            return Scheme("fp4", fp4_codes("weight"), scales, unit)
        case "MXFP4" | "W4A16_MXFP4" | "W4A8_MXFP4_FP8":
            return Scheme("fp4", fp4_codes("weight"), Grid("weight_scale", E8M0, width=group or 32))
        case "W8A16":
            return Scheme("int8", Grid("weight", ("I8",)), Grid("weight_scale", FLOATS, width=ALL))
