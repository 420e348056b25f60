"""A hyper-connection: each token decides how a branch meets several residual streams."""

import torch
from torch import Tensor

from splitserve.common.models.linear import Linear
from splitserve.common.models.loader import Loader
from splitserve.common.spec.model import ModelSpec
from splitserve.kernels.ops import HyperWeights


class HyperConnection:
    """Every column computes all of it. The last of a model only reads the streams."""

    def __init__(self, load: Loader, name: str, model: ModelSpec, writes: bool = True) -> None:
        assert model.hyper is not None
        spec, n = model.hyper, model.hyper.streams
        parts = [n, n, n * n] if writes else [n]
        self._ops = load.ops
        self._logits = Linear(
            load.without_adapters(), {name: sum(parts)}, model.residual_width, exact=True
        )
        scales = load.weights.read(f"{load.prefix}{name}_scale", len(parts))
        self._weights = HyperWeights(
            streams=n,
            scales=load.place(torch.cat(list(map(Tensor.expand, scales, parts)))),
            biases=load.vector(f"{name}_base", sum(parts)),
            iterations=spec.iterations,
            eps=spec.eps,
            norm_eps=model.norm_eps,
        )

    def __call__(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        return self._ops.read_streams(streams, self._logits(streams), self._weights)
