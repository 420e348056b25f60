"""The mixture of experts."""

from dataclasses import replace

from torch import Tensor

from splitserve.common.base.spans import Cut, Span
from splitserve.common.models.layers.mlp import Mlp, activation, input_rows
from splitserve.common.models.linear import ExpertLinear, Linear
from splitserve.common.models.loader import Loader
from splitserve.common.parallel.experts import Mixture
from splitserve.common.spec.model import ModelSpec, MoeSpec, RouterSpec
from splitserve.kernels.ops import Batch, Plans, Routing


class Moe:
    """Every column routes alike, and holds a slice of each of its replica's experts."""

    def __init__(self, load: Loader, spec: MoeSpec, model: ModelSpec) -> None:
        self._ops = load.ops
        self._collectives = load.collectives
        self._count = spec.router.experts
        width = hidden = model.hidden_size
        # Rounding could change which experts win, and this matrix is small.
        self._router = Linear(load, {spec.router.module: self._count}, hidden, exact=True)
        self._routing = _routing(load, spec.router)
        self._shared = Mlp(load, spec.shared, model) if spec.shared else None
        self._down = self._up = None
        if neck := spec.bottleneck:
            width = neck.width
            self._down = Linear(load, {neck.down: width}, hidden, neck.bias)
            # Given as a cut, since it is applied to partial sums and its bias must count once.
            self._up = Linear(load, {neck.up: hidden}, Cut(Span(0, width), width), neck.bias)
        expert, load = spec.expert, load.under(spec.expert.module)
        if load.has("down_proj.weight"):  # stacked as `transformers` holds them in memory
            fused = ("gate_up_proj" if expert.gated else "up_proj",)
            inputs = ("gate_proj", "up_proj") if load.has("gate_proj.weight") else fused  # in GGUF
            expert = replace(expert, inputs=inputs, output="down_proj")
        inner = load.partition.share(expert.width)
        self._input = ExpertLinear(load, self._count, input_rows(expert, inner), width)
        self._output = ExpertLinear(
            load.sparing(expert.output), self._count, {expert.output: width}, inner
        )
        self._activate = activation(load.ops, expert)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        ops, collectives = self._ops, self._collectives
        ids, weights = ops.route(self._router(x), self._routing, batch.slots)  # [rows, top_k]
        shared = self._shared.partial_sum(x) if self._shared else None
        inputs = self._down(x) if self._down else x
        mixture = Mixture(inputs, ids, weights, shared, self._count, self._experts)
        if self._up is None:
            return self._output.reduce(collectives.mix_experts(mixture))
        routed = self._up.partial(collectives.mix_experts(replace(mixture, shared=None)))
        return self._output.reduce(routed if shared is None else ops.add(routed, shared))

    def _experts(self, x: Tensor, ids: Tensor) -> Tensor:
        plans: Plans = {}
        return self._output.partial(self._activate(self._input.partial(x, ids, plans)), ids, plans)


def _routing(load: Loader, spec: RouterSpec) -> Routing:
    bias = None
    if spec.scoring == "sigmoid":
        bias = load.vector(f"{spec.module}.e_score_correction_bias", spec.experts)
    return Routing(
        spec.top_k, spec.scoring, spec.normalize, spec.scale, bias, spec.groups, spec.top_groups
    )
