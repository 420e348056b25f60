"""Made-up weights, to measure a model's speed from its config alone."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.common.base.spans import Cut, whole
from splitserve.common.checkpoint.weights import Weights
from splitserve.kernels.ops import CPU

_STRIDES = (1013, 1019, 1009, 7, 1)


class RandomWeights(Weights):
    """A tensor is a view that slides along one vector of noise.

    So it costs nothing until it is packed, and its values do not depend on how ranks cut it. Only
    the vector goes to `device`, which spares a GPU the upload of every matrix.
    """

    def __init__(self, device: torch.device = CPU) -> None:
        super().__init__([], lambda _: None)
        self._device = device

    def read(self, name: str, *axes: int | Cut) -> Tensor:
        cuts = list(map(whole, axes))
        if not cuts:  # a bound for clipping
            return torch.tensor(-torch.inf if name.endswith("_min") else torch.inf)
        if len(cuts) == 1:
            return torch.full([len(cuts[0])], float(name.endswith((".weight", "scale", "scalar"))))
        strides = _STRIDES[-len(cuts) :]
        length = sum(cut.of * stride for cut, stride in zip(cuts, strides, strict=True))
        noise = torch.randn(length, generator=torch.Generator().manual_seed(0))
        first = sum(cut.span.start * stride for cut, stride in zip(cuts, strides, strict=True))
        scaled: Tensor = (noise * cuts[-1].of ** -0.5).bfloat16().to(self._device)
        return scaled.as_strided(list(map(len, cuts)), strides, first)

    def read_integers(self, name: str, *shape: int) -> NDArray[np.int64]:
        """A vector holds offsets, and each row of a table holds different choices."""
        return np.broadcast_to(np.arange(shape[-1]) * (len(shape) > 1), shape)
