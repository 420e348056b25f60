"""AWQ's GEMM layout: transposed matrices, with the 4-bit codes of eight outputs in each word."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import AliasChoices, BeforeValidator, Field, field_validator

from splitserve.common.checkpoint.weight_formats.base import FLOATS
from splitserve.common.checkpoint.weight_formats.grids import Grid
from splitserve.common.checkpoint.weight_formats.schemes import GroupWidth, Scheme, SchemeFormat

_Gemm = Annotated[Literal["gemm"], BeforeValidator(lambda name: str(name).lower())]
_FIELDS = 0, 4, 1, 5, 2, 6, 3, 7


class Awq(SchemeFormat, frozen=True):
    """Its activation-aware scales are already folded into the layers before."""

    method = "awq"

    bits: Literal[4] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupWidth = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    # Tools name the layout under any of these keys.
    version: _Gemm = "gemm"
    format: _Gemm = "gemm"
    checkpoint_format: _Gemm = "gemm"
    backend: str | None = None
    adapter: None = None
    rotation: None = None

    def list_schemes(self) -> list[Scheme]:
        codes = Grid(
            "qweight", ("I32",), height=8, transposed=True, packed="outputs", bits=4, fields=_FIELDS
        )
        scales = Grid("scales", FLOATS, width=self.group_size, transposed=True)
        zeros = replace(codes, tensor="qzeros", width=self.group_size)
        return [Scheme("int4", codes, scales, zero_points=zeros)]

    @field_validator("backend")
    @classmethod
    def _is_not_llm_awq(cls, backend: str | None) -> str | None:
        if backend == "llm-awq":
            raise ValueError("it has a layout of its own")
        return backend
