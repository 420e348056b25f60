"""GPTQ: transposed matrices, with the codes of several inputs in each word."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, model_validator

from splitserve.common.checkpoint.weight_formats.base import FLOATS
from splitserve.common.checkpoint.weight_formats.grids import Grid
from splitserve.common.checkpoint.weight_formats.schemes import (
    INTEGERS,
    GroupWidth,
    Scheme,
    SchemeFormat,
)


class _Settings(BaseModel, frozen=True):
    bits: Literal[4, 8]
    group_size: GroupWidth = Field(128, validate_default=True)
    desc_act: bool = False
    sym: bool = False  # the stored zero points are right either way


class Gptq(SchemeFormat, _Settings, frozen=True):
    method = "gptq"

    checkpoint_format: Literal["gptq", "gptq_v2"] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    dynamic: dict[str, _Settings]  # GPTQModel's other settings, for modules by their pattern
    is_marlin_format: Literal[False] = False
    pack_dtype: Literal["int32"] = "int32"
    adapter: None = None
    rotation: None = None

    def list_schemes(self) -> list[Scheme]:
        # Their tensors look alike, and an asymmetric scheme reads a symmetric module rightly.
        return list(map(self._scheme, sorted([self, *self.dynamic.values()], key=lambda s: s.sym)))

    def _scheme(self, settings: _Settings) -> Scheme:
        bits, width = settings.bits, settings.group_size
        words = Grid("qweight", ("I32",), transposed=True, bits=bits)
        zeros = replace(words, tensor="qzeros", height=32 // bits, width=width, packed="outputs")
        if self.checkpoint_format == "gptq":  # each is saved less 1, and a 0 borrows from the next
            zeros = replace(zeros, less=0x11111111 if bits == 4 else 0x01010101)
        return Scheme(
            INTEGERS[bits],
            replace(words, width=32 // bits, packed="inputs"),
            Grid("scales", FLOATS, width=width, transposed=True),
            zero_points=zeros,
            symmetric=settings.sym,
            groups=Grid("g_idx", ("I32", "I64")),
            act_order=settings.desc_act,
        )

    @model_validator(mode="before")
    @classmethod
    def _complete_dynamic(cls, details: dict[str, Any]) -> dict[str, Any]:
        """An entry has only what differs. One whose pattern begins with "-:" excludes modules."""
        dynamic = details.get("dynamic") or {}
        if isinstance(dynamic, dict):
            dynamic = {
                pattern: details | changes if isinstance(changes, dict) else changes
                for pattern, changes in dynamic.items()
                if not pattern.startswith("-:")
            }
        return details | {"dynamic": dynamic}
