"""The dense MLP."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from splitserve.common.base.spans import Cut
from splitserve.common.models.linear import Linear
from splitserve.common.models.loader import Loader, Rows, bands
from splitserve.common.spec.model import MlpSpec, ModelSpec
from splitserve.kernels.glu import Glu
from splitserve.kernels.ops import Batch, Ops


class Mlp:
    def __init__(self, load: Loader, spec: MlpSpec, model: ModelSpec) -> None:
        load = load.under(spec.module).sparing(spec.output)
        self._activate = activation(load.ops, spec)
        width, shares = load.partition.share(spec.width), load.partition.shares(spec.width)
        self._input = Linear(load, input_rows(spec, width), model.hidden_size, spec.bias)
        self._output = Linear(load, {spec.output: model.hidden_size}, shares, spec.bias)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._output(self._activate(self._input(x)))

    def partial(self, x: Tensor) -> Tensor:
        return self._output.partial(self._activate(self._input(x)))


def activation(ops: Ops, spec: MlpSpec) -> Callable[[Tensor], Tensor]:
    unit = spec.activation
    return partial(ops.glu, unit=unit) if isinstance(unit, Glu) else ops.relu_squared


def input_rows(spec: MlpSpec, width: Cut) -> dict[str, Rows]:
    fused = spec.gated and len(spec.inputs) == 1
    return dict.fromkeys(spec.inputs, bands(width, width) if fused else width)
