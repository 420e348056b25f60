"""compressed-tensors, which llmcompressor writes: a scheme for each group of modules."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from splitserve.common.checkpoint.weight_formats.base import FLOATS
from splitserve.common.checkpoint.weight_formats.fp8 import Side
from splitserve.common.checkpoint.weight_formats.grids import ALL, Grid
from splitserve.common.checkpoint.weight_formats.schemes import (
    E4M3,
    E8M0,
    INTEGERS,
    GroupWidth,
    Scheme,
    SchemeFormat,
    fp4_codes,
    fp8_scheme,
)
from splitserve.kernels.quantised import SMALLEST_GROUP

_Format = Literal[
    "dense",
    "naive-quantized",
    "int-quantized",
    "float-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
]
_Unset = Annotated[None, BeforeValidator(lambda value: value or None)]


class _Weights(BaseModel, frozen=True):
    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: GroupWidth | None = None
    block_structure: tuple[Side, Side] | None = None
    # With "weight" or "static", only the calibration was in act-order.
    actorder: Literal["weight", "static", "group", "dynamic"] | bool | None = None
    dynamic: Literal[False] = False

    @property
    def block(self) -> tuple[int, int]:
        by_row = self.group_size or self.strategy == "channel"
        return self.block_structure or (1 if by_row else ALL, self.group_size or ALL)

    def scheme(self, packed: bool) -> Scheme:
        if self.type == "int":
            return self._integer_scheme(packed)
        if self.num_bits == 8:
            return fp8_scheme(*self.block)
        codes = fp4_codes("weight_packed")
        if self.strategy != "tensor_group":
            return Scheme("fp4", codes, Grid("weight_scale", E8M0, *self.block))
        unit = Grid("weight_global_scale", FLOATS, ALL, ALL)
        scales = Grid("weight_scale", E4M3, *self.block)
        return Scheme("fp4", codes, scales, unit, global_divides=True)

    def _integer_scheme(self, packed: bool) -> Scheme:
        bits, (height, width) = self.num_bits if packed else 8, self.block
        codes, zeros = Grid("weight", ("I8",)), Grid("weight_zero_point", ("I8",), height, width)
        if packed:
            codes = Grid("weight_packed", ("I32",), width=32 // bits, packed="inputs", bits=bits)
        if packed and height == 1:
            zeros = Grid(zeros.tensor, ("I32",), 32 // bits, width, packed="outputs", bits=bits)
        return Scheme(
            INTEGERS[bits],
            codes,
            Grid("weight_scale", FLOATS, height, width),
            zero_points=None if self.symmetric else zeros,
            groups=Grid("weight_g_idx", ("I32", "I64")),
            act_order=self.actorder in (True, "group", "dynamic"),
        )

    @model_validator(mode="after")
    def _is_served(self) -> Self:
        if self.type == "float" and not self.symmetric:
            raise ValueError("floats must be symmetric")
        if self.type == "int" and self.strategy == "tensor_group":
            raise ValueError("integers cannot have the strategy tensor_group")
        if (self.type, self.num_bits) != ("float", 8) and self.block[1] % SMALLEST_GROUP:
            raise ValueError(f"a block's width must be a multiple of {SMALLEST_GROUP}")
        return self


class _Group(BaseModel, frozen=True):
    weights: _Weights | None = None
    format: _Format | None = None


class _Sparsity(BaseModel, frozen=True):
    format: Literal["dense"] = "dense"  # its zeros are saved like any other weight


class CompressedTensors(SchemeFormat, frozen=True):
    method = "compressed-tensors"

    format: _Format = "dense"
    config_groups: dict[str, _Group] = Field(default_factory=dict)
    sparsity_config: _Sparsity | None = None
    moe_sparsity_config: _Unset = None
    transform_config: _Unset = None  # rotations, of which some apply to the activations

    def list_schemes(self) -> list[Scheme]:
        return [
            group.weights.scheme(packed=(group.format or self.format) == "pack-quantized")
            for group in self.config_groups.values()
            if group.weights
        ]

    @model_validator(mode="after")
    def _is_compressed(self) -> Self:
        for group in self.config_groups.values():
            if group.weights and (group.format or self.format) == "dense":
                raise ValueError("the format dense holds weights that are yet to be quantised")
        return self
