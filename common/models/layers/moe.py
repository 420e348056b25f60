"""The mixture of experts."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from splitserve.common.base.errors import StartupError
from splitserve.common.models.adapter_sites import expert_sites
from splitserve.common.models.layers.mlp import Mlp, activation, input_rows
from splitserve.common.models.linear import ExpertLinear, Linear
from splitserve.common.models.loader import Loader
from splitserve.common.parallel.experts import Mixture
from splitserve.common.spec.model import ModelSpec, MoeSpec, RouterSpec
from splitserve.kernels.ops import Batch, Plans, Routing

_SIGMOID = Routing(1, "sigmoid", normalize=False)  # a gated expert is a mixture of one


class Moe:
    """Every column routes alike, and holds a slice of each of its replica's experts."""

    def __init__(self, load: Loader, spec: MoeSpec, model: ModelSpec) -> None:
        self._ops = load.ops
        self._collectives = load.collectives
        self._spec = spec
        self._routes = load.routes
        hidden = model.hidden_size
        gates = {spec.router.module: spec.router.experts}
        gates |= {spec.shared_gate: 1} if spec.shared_gate else {}
        # Rounding could change which experts win, and this matrix is small.
        self._gates = Linear(load, gates, hidden, spec.router.logit_bias, exact=True)
        self._routing = _routing(load, spec.router, model.vocab_size)
        self._shared = Mlp(load, spec.shared, model) if spec.shared else None
        width = spec.bottleneck.width if spec.bottleneck else hidden
        experts, inner = load.under(spec.expert.module), load.partition.share(spec.expert.width)
        self._input, self._output = _expert_matrices(experts, spec, width)
        [height], inputs = self._output.division.outputs.values(), self._output.division.inputs
        matrices = (input_rows(spec.expert, inner), width), ({spec.expert.output: height}, inputs)
        self._sites = expert_sites(experts, spec, width, *matrices)
        self._down = self._up = None
        if neck := spec.bottleneck:
            self._down = Linear(load, {neck.down: width}, hidden, neck.bias)
            self._up = Linear(load, {neck.up: hidden}, self._output.division.parts, neck.bias)
        self._activate = activation(load.ops, spec.expert)
        self._one = load.place(torch.ones(1, 1))

    def __call__(
        self,
        x: Tensor,
        batch: Batch,
        router_input: Tensor | None = None,
        tokens: Tensor | None = None,
    ) -> Tensor:
        ops, count = self._ops, self._spec.router.experts
        logits = self._gates(x if router_input is None else router_input)
        # Both are [rows, top_k].
        ids, weights = ops.route(logits[:, :count], self._routing, batch.slots, tokens)
        if self._routes is not None:
            self._routes.append(ids.view(torch.float32))  # to travel with activations
        shared = self._shared.partial(x) if self._shared else None
        if shared is not None and self._spec.shared_gate:
            shared = ops.combine(shared, ops.route(logits[:, count:], _SIGMOID)[1])
        inputs = self._down(x) if self._down else x
        if self._up is None:
            return self._output.division.complete(self._mix(inputs, ids, weights, shared))
        routed = self._up.partial(self._mix(inputs, ids, weights, None))
        return self._up.division.complete(routed if shared is None else ops.add(routed, shared))

    def _mix(self, x: Tensor, ids: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor:
        mixture = Mixture(x, ids, weights, shared, self._spec.router.experts, self._experts)
        if not self._spec.weighs_inputs:
            return self._collectives.mix_experts(mixture)
        # Each choice has inputs of its own, so each is a mixture. Published models make one choice.
        mixture = replace(mixture, weights=self._one.expand(len(x), 1))
        for choice, weight in zip(ids.unbind(1), weights.unbind(1), strict=True):
            weighed = self._ops.combine(x, weight[:, None])
            total = self._collectives.mix_experts(replace(mixture, x=weighed, ids=choice[:, None]))
            mixture = replace(mixture, shared=total)
        return total

    def _experts(self, x: Tensor, ids: Tensor) -> Tensor:
        plans: Plans = {}
        inner = self._activate(self._input.partial(x, ids, plans, self._sites[0]))
        return self._output.partial(inner, ids, plans, self._sites[1])


def _expert_matrices(load: Loader, spec: MoeSpec, width: int) -> tuple[ExpertLinear, ExpertLinear]:
    expert, count = spec.expert, spec.router.experts
    inner, order = load.partition.share(expert.width), None
    if is_stacked := load.has("down_proj.weight"):  # as `transformers` holds them in memory
        fused = ("gate_up_proj" if expert.gated else "up_proj",)
        inputs = ("gate_proj", "up_proj") if load.has("gate_proj.weight") else fused  # in GGUF
        expert = replace(expert, inputs=inputs, output="down_proj")
    rows = input_rows(expert, inner)
    if is_stacked and spec.interleaved:  # put apart as they load, so that no kernel need know
        rows = dict.fromkeys(rows, inner * 2)
        order = torch.arange(2 * len(inner)).view(-1, 2).T.flatten()
    if spec.transposed:
        load.transpose({"gate_up_proj": 2 * expert.width, "down_proj": width})
    output, shares = {expert.output: width}, load.partition.shares(expert.width)
    return (
        ExpertLinear(load, count, rows, width, expert.bias, order),
        ExpertLinear(load.sparing(*output), count, output, shares, expert.bias),
    )


def _routing(load: Loader, spec: RouterSpec, vocab_size: int) -> Routing:
    bias, expert_scales = (
        load.vector(name, spec.experts) if name else None
        for name in (spec.score_bias, spec.expert_scales)
    )
    return Routing(
        top_k=spec.top_k,
        scoring=spec.scoring,
        normalize=spec.normalize,
        scale=spec.scale,
        bias=bias,
        groups=spec.groups,
        top_groups=spec.top_groups,
        expert_scales=expert_scales,
        table=_expert_table(load, spec, vocab_size) if spec.table else None,
    )


def _expert_table(load: Loader, spec: RouterSpec, vocab_size: int) -> Tensor:
    name = f"{load.prefix}{spec.table}"
    table = np.sort(load.weights.read_integers(name, vocab_size, spec.top_k))
    if table.min() < 0 or table.max() >= spec.experts or not np.diff(table).all():
        raise StartupError(
            f"{name} does not give each token {spec.top_k} different experts of {spec.experts}. "
            "Use the config.json that the weights came with."
        )
    return torch.from_numpy(np.ascontiguousarray(table)).to(load.ops.device, torch.int32)
