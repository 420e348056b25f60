"""How the C kernels are told of a matrix, and the lossless 12-bit form of csrc/squeeze.h."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.library import DTYPE_IDS, PANEL_GROUP, Field, Library
from splitserve.kernels.native.codes import GROUP, code_fields
from splitserve.kernels.native.program import Caller
from splitserve.kernels.ops import PackedStack, PackedWeight

_EXPONENTS = 16  # that have a code
_SAMPLED_VALUES = 1 << 14
_MOST_MISFITS = 1 / 128
# With narrower vectors, expanding takes longer than the reading that it saves.
_WIDE_ENOUGH = ("avx512_bf16", "avx512_vnni", "avx512")


@dataclass(frozen=True, slots=True, kw_only=True)
class SqueezedWeight(PackedWeight):
    misfit_starts: Tensor
    misfits: Tensor | None
    lowest_exponent: int


class Squeezer(Caller):
    def __init__(self, library: Library, squeezes: bool | None = None) -> None:
        super().__init__(library)
        self.squeezes = library.isa in _WIDE_ENOUGH if squeezes is None else squeezes

    def _squeeze(self, weight: Tensor, bias: Tensor | None) -> SqueezedWeight | None:
        """None if too many values have no code, as in a matrix that was pruned."""
        outputs, inputs = weight.shape
        padding = (0, inputs % 2, 0, -outputs % GROUP)
        padded = functional.pad(weight, padding) if any(padding) else weight.contiguous()
        lowest_exponent = _lowest_exponent(weight)
        # The extra outputs are dropped, so they can have a value that has a code, as 0 has none.
        padded[outputs:].view(torch.int16).fill_(lowest_exponent << 7)
        starts = torch.zeros(len(padded) // GROUP + 1, dtype=torch.int32)
        draft = SqueezedWeight(
            padded,
            bias,
            outputs,
            inputs,
            misfit_starts=starts,
            misfits=None,
            lowest_exponent=lowest_exponent,
        )
        self._call("squeeze", **weight_fields(draft), pairs=padded)
        if not 0 <= (count := int(starts.sum())) < _MOST_MISFITS * padded.numel():
            return None
        squeezed = replace(
            draft,
            data=self._weights.zeros((padded.numel() * 3 // 4,), torch.bfloat16),
            misfit_starts=starts.cumsum_(0),
            misfits=self._weights.zeros((count + 1, 2), torch.int32),  # never a null pointer
        )
        self._call("squeeze", **weight_fields(squeezed), pairs=padded)
        return squeezed


def panels_for(outputs: int) -> int:
    return -(-outputs // GROUP) * PANEL_GROUP


def weight_fields(weight: PackedWeight | PackedStack) -> dict[str, Field]:
    squeezed = weight if isinstance(weight, SqueezedWeight) else None
    return {
        "data": weight.data,
        "dtype": 0 if weight.quantised else DTYPE_IDS[weight.data.dtype],
        "inputs": weight.inputs,
        "panels": panels_for(weight.outputs),
        "misfit_starts": squeezed.misfit_starts if squeezed else None,
        "misfits": squeezed.misfits if squeezed else None,
        "lowest_exponent": squeezed.lowest_exponent if squeezed else 0,
        **code_fields(weight.quantised),
    }


def _lowest_exponent(weight: Tensor) -> int:
    """Of the run of exponents that most values have."""
    bits = weight.view(torch.int16).flatten()
    sample = bits[:: len(bits) // _SAMPLED_VALUES | 1]
    counts = torch.bincount((sample >> 7 & 0xFF).long(), minlength=256)
    return int(counts.unfold(0, _EXPONENTS, 1).sum(1).argmax())
