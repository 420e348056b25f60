"""Lays quantised matrices out as csrc/codes.h reads them."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.library import DTYPE_IDS, PANEL, PANEL_GROUP, Field
from splitserve.kernels.native.program import Caller, row_fields
from splitserve.kernels.ops import CPU, PackedCodes, PackedStack
from splitserve.kernels.packing import empty_codes, parts_to_store
from splitserve.kernels.quantised import BITS, Encoding, Quantised

GROUP = PANEL * PANEL_GROUP

_UNIT = 32  # columns, whose codes fill whole words at any width
# The most activations under one scale. More would be faster, and lose more to an outlier.
_LONGEST_BLOCK = 64
_LONGEST_FP8_BLOCK = 128
_ENCODING_IDS = {"int4": 1, "int5": 2, "int6": 3, "int8": 4, "fp4": 5, "fp8": 6}


class CodePacker(Caller):
    def empty_quantised(self, count: int, outputs: int, like: Quantised) -> PackedStack:
        def room(rows: Tensor) -> Tensor:
            shape = (count, -(-outputs // GROUP), rows.shape[1], GROUP)
            return self._weights.zeros(shape, rows.dtype)

        columns = like.codes.shape[1]
        columns += -columns % max(_UNIT, _block(like))
        data = room(_words(like.codes[:0], like.encoding, columns))
        codes = empty_codes(like, count, columns, room, CPU)
        return PackedStack(data, count, outputs, like.inputs, codes)

    def pack_rows(self, stack: PackedStack, index: int, rows: Tensor, part: Quantised) -> None:
        assert stack.quantised is not None
        words = _words(part.codes, part.encoding, stack.quantised.columns)
        for target, values in parts_to_store(stack, index, part, words):
            self._interleave(target, rows, values)

    def _interleave(self, target: Tensor, places: Tensor, rows: Tensor) -> None:
        """Stores the rows at those places in `target`, [outputs / height, columns, height]."""
        _, depth, height = target.shape
        if rows.itemsize != 4:
            target[places // height, : rows.shape[1], places % height] = rows
            return
        rows, places = rows.contiguous(), places.contiguous()
        self._call(
            "interleave",
            **row_fields(x=rows),
            places=places,
            rows=len(rows),
            width=rows.shape[1],
            out=target,
            depth=depth,
            height=height,
        )


def code_fields(codes: PackedCodes | None) -> dict[str, Field]:
    """A `code_format`."""
    fields: dict[str, Field] = {
        "encoding": _ENCODING_IDS[codes.encoding] if codes else 0,
        "zero": codes.zero if codes else 0,
        "columns": codes.columns if codes else 0,
        "block": _block(codes) if codes else 0,
        "sources": codes.sources if codes else None,
    }
    for name in ("scales", "offsets"):
        for n, factor in enumerate([*getattr(codes, name, ()), None, None][:2]):
            fields[f"{name}{n}"] = factor and factor.values
            fields[f"{name}{n}_dtype"] = factor and DTYPE_IDS[factor.values.dtype]
            fields[f"{name}{n}_size"] = factor and factor.size
    return fields


def _block(matrix: Quantised | PackedCodes) -> int:
    longest = _LONGEST_FP8_BLOCK if matrix.encoding == "fp8" else _LONGEST_BLOCK
    return math.gcd(longest, *(factor.size for factor in matrix.factors))


def _words(codes: Tensor, encoding: Encoding, columns: int) -> Tensor:
    """Each row's words, or in fp8 its bytes."""
    if columns > codes.shape[1]:
        codes = functional.pad(codes, (0, columns - codes.shape[1]))
    if encoding == "fp8":
        return codes
    steps = codes.contiguous().view(len(codes), columns // _UNIT, _UNIT).view(torch.int32)
    if BITS[encoding] == 8:
        return steps.flatten(1)
    spare = BITS[encoding] - 4
    low = steps & 0x0F0F0F0F if spare else steps
    planes = [torch.add(low[..., ::2], low[..., 1::2], alpha=16)]
    if spare:
        high = torch.unflatten((steps ^ low) >> 4, 2, (spare, -1))
        high <<= torch.arange(0, 8, spare, dtype=torch.int32)
        planes.append(high.sum(dim=3, dtype=torch.int32))
    return torch.cat(planes, dim=2).flatten(1)
