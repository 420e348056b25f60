"""Quantises rows of floats, each by itself and with no calibration."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.quantised import BITS, Encoding, Factor, Quantised

_GROUP = 64


def _by_row(matrix: Tensor, largest: int) -> tuple[Tensor, Factor]:
    """Rows whose peak is `largest`. One that is not finite gets zeros, under its scale."""
    scales = matrix.abs().amax(dim=1, keepdim=True).float() / largest
    return (matrix / scales).nan_to_num_(0, 0, 0), Factor(scales)


def _int8(matrix: Tensor) -> Quantised:
    levels, scales = _by_row(matrix, 127)
    return Quantised("int8", levels.round_().add_(128).byte(), (scales,), zero=128)


def _fp8(matrix: Tensor) -> Quantised:
    levels, scales = _by_row(matrix, 448)
    return Quantised("fp8", levels.to(torch.float8_e4m3fn).view(torch.uint8), (scales,))


def _in_groups(encoding: Encoding, matrix: Tensor) -> Quantised:
    """Each group's levels run from its least value to its greatest.

    Its step and its least value take a byte each, under a scale for the row.
    """
    rows, inputs = matrix.shape
    top = 2 ** BITS[encoding] - 1
    groups = functional.pad(matrix.float(), (0, -inputs % _GROUP)).view(rows, -1, _GROUP)
    least, greatest = groups.amin(dim=2), groups.amax(dim=2)
    depths, depth_unit = _by_row(-least, 127)
    depth = depths.round_() * depth_unit.values
    steps, step_unit = _by_row((greatest + depth) / top, 127)
    step = steps.round_().clamp_(min=1) * step_unit.values
    codes = (groups + depth[..., None]).div_(step[..., None]).nan_to_num_(0, 0, 0)
    return Quantised(
        encoding,
        codes.round_().clamp_(0, top).byte().flatten(1)[:, :inputs],
        scales=(Factor(steps.char(), _GROUP), step_unit),
        offsets=(Factor(depths.char(), _GROUP), depth_unit),
    )


QUANTISERS: dict[str, Callable[[Tensor], Quantised]] = {
    "int4": partial(_in_groups, "int4"),
    "int5": partial(_in_groups, "int5"),
    "int6": partial(_in_groups, "int6"),
    "int8": _int8,
    "fp8": _fp8,
}
