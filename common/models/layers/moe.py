"""The mixture of experts."""

from dataclasses import replace

import torch
from torch import Tensor

from splitserve.common.base.spans import Cut, Span
from splitserve.common.models.layers.mlp import Mlp, activation, input_rows
from splitserve.common.models.loader import Loader
from splitserve.common.parallel.experts import Mixture
from splitserve.common.spec.model import MlpSpec, ModelSpec, MoeSpec, RouterSpec
from splitserve.kernels.ops import Batch, Plans, Routing


class Moe:
    """Every column routes alike, and holds a slice of each of its replica's experts."""

    def __init__(self, load: Loader, spec: MoeSpec, model: ModelSpec) -> None:
        self._ops = load.ops
        self._collectives = load.collectives
        self._count = spec.router.experts
        width = hidden = model.hidden_size
        # Rounding could change which experts win, and this matrix is small.
        exactly = replace(load, dtype=torch.float32)
        self._router = exactly.matrix({spec.router.module: self._count}, hidden)
        self._routing = _routing(load, spec.router)
        self._shared = Mlp(load, spec.shared, model) if spec.shared else None
        self._down = self._up = None
        if neck := spec.bottleneck:
            width = neck.width
            self._down = load.matrix({neck.down: width}, hidden, neck.bias)
            # Given as a cut, since it is applied to partial sums and its bias must count once.
            self._up = load.matrix({neck.up: hidden}, Cut(Span(0, width), width), neck.bias)
        self._experts = _Experts(load, spec.expert, self._count, width)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        ops, collectives = self._ops, self._collectives
        logits = ops.linear(x, self._router, wide=True)
        ids, weights = ops.route(logits, self._routing, batch.slots)  # [rows, top_k]
        shared = self._shared.partial_sum(x) if self._shared else None
        inputs = ops.linear(x, self._down) if self._down else x
        mixture = Mixture(inputs, ids, weights, shared, self._count, self._experts)
        if self._up is None:
            return collectives.sum(collectives.mix_experts(mixture))
        routed = ops.linear(collectives.mix_experts(replace(mixture, shared=None)), self._up)
        return collectives.sum(routed if shared is None else ops.add(routed, shared))


class _Experts:
    def __init__(self, load: Loader, spec: MlpSpec, count: int, hidden: int) -> None:
        load, ops = load.under(spec.module), load.ops
        if load.has("down_proj.weight"):  # stacked as `transformers` holds them in memory
            inputs = "gate_up_proj" if spec.gated else "up_proj"
            spec = replace(spec, inputs=(inputs,), output="down_proj")
        stacked = load.has(f"{spec.output}.weight")
        own, width = load.partition.experts(count), load.partition.share(spec.width)
        self._ops = ops
        self._first = own.start
        self._activate = activation(ops, spec)
        self._input = ops.empty_stack(len(own), len(width) * (1 + spec.gated), hidden, load.dtype)
        self._output = ops.empty_stack(len(own), hidden, len(width), load.dtype)
        for expert in range(count):
            if expert not in own:
                load.leave(str(expert))
                continue
            source = load if stacked else load.under(str(expert))
            layer = Cut(Span(expert, expert + 1), count) if stacked else None
            first = source.read(input_rows(spec, width), "weight", hidden, layer=layer)
            ops.pack_into(self._input, expert - own.start, first)
            second = source.read({spec.output: hidden}, "weight", width, layer=layer)
            ops.pack_into(self._output, expert - own.start, second)

    def __call__(self, x: Tensor, ids: Tensor) -> Tensor:
        """A row for each of `ids`: zeros for an expert that is held elsewhere."""
        ops, first = self._ops, self._first
        plans: Plans = {}
        activated = self._activate(ops.expert_linear(x, self._input, ids, first, plans))
        return ops.expert_linear(activated, self._output, ids, first, plans)


def _routing(load: Loader, spec: RouterSpec) -> Routing:
    bias = None
    if spec.scoring == "sigmoid":
        bias = load.vector(f"{spec.module}.e_score_correction_bias", spec.experts)
    return Routing(
        spec.top_k, spec.scoring, spec.normalize, spec.scale, bias, spec.groups, spec.top_groups
    )
