"""Tensors that have an element for each block of a matrix: its codes, scales and zero points."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from splitserve.common.base.spans import Cut, whole
from splitserve.common.checkpoint.weight_formats.base import StoredModule
from splitserve.kernels.quantised import WHOLE_ROW, Tensor

ALL = WHOLE_ROW  # as a block's height or width


@dataclass(frozen=True, slots=True)
class Grid:
    """An element stands for `height` outputs and `width` inputs.

    They share its value, unless it is `packed` along them: then it has a field of `bits` for each.
    """

    tensor: str
    dtypes: tuple[str, ...]
    height: int = 1
    width: int = 1
    transposed: bool = False
    packed: Literal["outputs", "inputs"] | None = None
    bits: int = 8
    fields: tuple[int, ...] = ()  # which field each output has, if not the next from the lowest
    less: int = 0  # what was taken from each packed element, as a whole, before it was saved
    run: int = 1  # a row is saved as runs of so many elements, on an axis of their own

    def misfit(self, module: StoredModule, outputs: int, inputs: int) -> int:
        """0 if the module has such a tensor for a matrix of that size."""
        shape = module.shape(self.tensor)
        if shape is None:
            return 3
        axes = self._axes(module, whole(outputs), whole(inputs))
        wrong_dtype = module.dtype(self.tensor) not in self.dtypes
        return wrong_dtype + (shape != [axis.of for axis in axes])

    def read(self, module: StoredModule, outputs: Cut, inputs: Cut) -> Tensor:
        """[outputs, the blocks that the inputs touch], or [outputs, inputs] if those are packed."""
        values = module.read(self.tensor, self._axes(module, outputs, inputs), self.dtypes)
        height, columns = len(outputs.covering(self.height)), inputs.covering(self.width)
        values = values.reshape(-1, height).T if self.transposed else values.reshape(height, -1)
        rows = np.arange(outputs.span.start, outputs.span.stop)
        rows -= outputs.span.start // self.height * self.height
        if self.packed == "outputs":
            if self.fields:
                rows += np.array(self.fields)[rows % self.height] - rows % self.height
            return self._unpack(values.T).T[rows]
        if self.height > 1:
            values = values[rows // self.height]
        if self.packed == "inputs":
            first = inputs.span.start - columns.widened(self.run).span.start * self.width
            return self._unpack(values)[:, first : first + len(inputs)]
        return values

    def _axes(self, module: StoredModule, outputs: Cut, inputs: Cut) -> list[Cut]:
        axes = [outputs.covering(self.height), inputs.covering(self.width * self.run)]
        axes = axes[:: -1 if self.transposed else 1] + [whole(self.run)] * (self.run > 1)
        # Tools differ in the axes of length 1 that they save.
        shape, longer = module.shape(self.tensor) or [], [axis for axis in axes if axis.of != 1]
        if [length for length in shape if length != 1] != [axis.of for axis in longer]:
            return axes
        return [whole(1) if length == 1 else longer.pop(0) for length in shape]

    def _unpack(self, words: Tensor) -> Tensor:
        """A byte for each field of each row."""
        fields = as_bytes(words + self.less if self.less else words)
        if self.bits == 4:
            pairs = fields.short()
            fields = ((pairs | pairs << 4) & 0x0F0F).view(fields.dtype)
        return fields


def as_bytes(rows: Tensor) -> Tensor:
    if rows.stride(1) != 1 or rows.shape[1] == 1:
        rows = rows.new_empty(rows.shape).copy_(rows)
    return rows.view(rows.new_empty(0).byte().dtype)
