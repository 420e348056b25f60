"""Loads a layer's spec as the branches that compute it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from splitserve.common.models.layers.attention import Attention
from splitserve.common.models.layers.delta_net import DeltaNet
from splitserve.common.models.layers.latent_attention import LatentAttention
from splitserve.common.models.layers.layer_inputs import layer_input_branch
from splitserve.common.models.layers.mamba import Mamba
from splitserve.common.models.layers.mlp import Mlp
from splitserve.common.models.layers.moe import Moe
from splitserve.common.models.layers.short_conv import ShortConv
from splitserve.common.models.loader import Loader
from splitserve.common.models.stream import Branch, Stream
from splitserve.common.spec.model import (
    AttentionSpec,
    DeltaNetSpec,
    LatentAttentionSpec,
    LayerSpec,
    MambaSpec,
    MixerSpec,
    ModelSpec,
    MoeSpec,
    ShortConvSpec,
)
from splitserve.kernels.ops import Batch, Pages

Mixer = Callable[[Tensor, dict[str, Pages], Batch], Tensor]
Compute = Callable[[Tensor, Stream], Tensor]


class BranchLoader:
    """For the layers of one stage, in order."""

    def __init__(self, model: ModelSpec) -> None:
        self._model = model
        self._pools = model.pools
        self._keepers = Counter[str]()  # the layers so far that keep a state in each pool

    def __call__(self, load: Loader, layer: LayerSpec, index: int) -> list[Branch]:
        """`index` counts from the stage's first layer."""
        model, branches = self._model, []

        def branch(norm: str, compute: Compute, output_norm: str | None) -> Branch:
            after = load.norm(output_norm, model.hidden_size) if output_norm else None
            return Branch(load.norm(norm, model.hidden_size), compute, after)

        if layer.mixer:
            compute = self._mixer(load, layer.mixer, layer.shares_states)
            mixer = branch(layer.mixer_norm, compute, layer.mixer_output_norm)
            branches.append(replace(mixer, caches=bool(layer.states)))
        if layer.mlp:
            branches.append(branch(layer.mlp_norm, _mlp(load, layer, model), layer.mlp_output_norm))
        if model.layer_inputs:
            branches.append(layer_input_branch(load, layer, model, index))
        if layer.scalar:
            scalar = float(load.weights.read(load.prefix + layer.scalar, 1))
            branches[-1] = replace(branches[-1], sum_scale=scalar)
        return branches

    def _mixer(self, load: Loader, spec: MixerSpec, shares_states: bool) -> Compute:
        mixer = _load_mixer(load, spec, self._model)
        pools = {name: self._pools[name, state] for name, state in spec.states.items()}
        if not shares_states:
            self._keepers.update(pools.values())
        places = {name: (pool, self._keepers[pool] - 1) for name, pool in pools.items()}

        def compute(x: Tensor, stream: Stream) -> Tensor:
            states = {name: stream.pools[pool].layers[at] for name, (pool, at) in places.items()}
            return mixer(x, states, stream.batches[stream.pools[next(iter(pools.values()))].batch])

        return compute


def _load_mixer(load: Loader, spec: MixerSpec, model: ModelSpec) -> Mixer:
    match spec:
        case AttentionSpec():
            return Attention(load, spec, model)
        case LatentAttentionSpec():
            return LatentAttention(load, spec, model)
        case MambaSpec():
            return Mamba(load, spec, model)
        case DeltaNetSpec():
            return DeltaNet(load, spec, model)
        case ShortConvSpec():
            return ShortConv(load, spec, model)


def _mlp(load: Loader, layer: LayerSpec, model: ModelSpec) -> Compute:
    assert layer.mlp is not None
    part = layer.mlp
    mlp = Moe(load, part, model) if isinstance(part, MoeSpec) else Mlp(load, part, model)
    if not (spec := layer.parallel_mlp):
        return lambda x, stream: mlp(x, stream.batches[0])

    assert isinstance(mlp, Moe)
    dense, hidden = Mlp(load, spec.dense, model), model.hidden_size
    names = spec.dense_output_norm, spec.experts_norm, spec.experts_output_norm
    after_dense, before_experts, after_experts = (load.norm(name, hidden) for name in names)
    before_router = load.vector(spec.router_scale, hidden) * hidden**-0.5
    ops, norm = load.ops, partial(load.ops.add_norm, None, eps=model.norm_eps)

    def both(x: Tensor, stream: Stream) -> Tensor:
        residual, batch = stream.residual, stream.batches[0]
        routed = mlp(norm(residual, before_experts), batch, norm(residual, before_router))
        return ops.add(norm(dense(x, batch), after_dense), norm(routed, after_experts))

    return both
