"""How the columns divide a matrix whose inputs are spread over them, as attention's heads are.

The usual way gives each column the weights of its own inputs, and adds up the products. That sum's
rounding depends on the number of columns. So with invariant kernels, each column gathers all the
inputs and computes a share of the outputs, exactly as a single column would. That takes one more
collective.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from splitserve.common.base.spans import Cut, Span
from splitserve.common.models.loader import Loader, Rows

Inputs = int | list[Span]  # how many, if every column has them all, or else each column's share


def _unchanged(x: Tensor) -> Tensor:
    return x


@dataclass(frozen=True, slots=True)
class Division:
    outputs: Mapping[str, Rows]  # of the weights that this column holds
    inputs: int | Cut
    operands: Callable[[Tensor], Tensor] = _unchanged  # from its inputs to what those multiply
    complete: Callable[[Tensor], Tensor] = _unchanged  # from any linear mix of such products
    # The outputs that each column's product covers. Another matrix can take them as its `Inputs`.
    parts: Inputs = 0

    @staticmethod
    def of(load: Loader, outputs: Mapping[str, Rows], inputs: Inputs) -> "Division":
        if isinstance(inputs, int):
            return Division(outputs, inputs)
        [(module, height)], width = outputs.items(), inputs[-1].stop
        assert isinstance(height, int)
        partition, collectives = load.partition, load.collectives
        if not load.ops.is_invariant:
            own, parts = Cut(inputs[partition.column], width), [Span(0, height)] * len(inputs)
            return Division(outputs, own, complete=collectives.all_reduce, parts=parts)
        parts = partition.shares(height)
        operands, complete = (partial(collectives.all_gather, shares=s) for s in (inputs, parts))
        return Division({module: partition.share(height)}, width, operands, complete, parts)
