"""Loads a layer's spec as the branches that compute it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from splitserve.common.models.layers.attention import Attention
from splitserve.common.models.layers.compressed_attention import CompressedAttention
from splitserve.common.models.layers.delta_net import DeltaNet, KimiDelta
from splitserve.common.models.layers.hyper_connection import HyperConnection
from splitserve.common.models.layers.latent_attention import LatentAttention
from splitserve.common.models.layers.layer_inputs import layer_input_branch
from splitserve.common.models.layers.mamba import Mamba
from splitserve.common.models.layers.mlp import Mlp
from splitserve.common.models.layers.moe import Moe
from splitserve.common.models.layers.short_conv import ShortConv
from splitserve.common.models.loader import Loader
from splitserve.common.models.stream import Branch, Cache, Stream
from splitserve.common.spec.model import (
    AttentionSpec,
    CompressedAttentionSpec,
    DeltaNetSpec,
    KimiDeltaSpec,
    LatentAttentionSpec,
    LayerSpec,
    MambaSpec,
    MixerSpec,
    ModelSpec,
    MoeSpec,
    ShortConvSpec,
)
from splitserve.kernels.ops import Batch, Pages

Mixer = Callable[[Tensor, dict[str, Cache], Stream], Tensor]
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

        def branch(norm: str, compute: Compute, output_norm: str | None, joint: str) -> Branch:
            after = load.norm(output_norm, model.hidden_size) if output_norm else None
            connection = HyperConnection(load, joint, model) if joint else None
            return Branch(load.norm(norm, model.hidden_size), compute, after, connection=connection)

        joints = (model.hyper.mixer, model.hyper.mlp) if model.hyper else ("", "")
        if layer.mixer:
            compute = self._mixer(load, layer.mixer, layer.shares_states)
            mixer = branch(layer.mixer_norm, compute, layer.mixer_output_norm, joints[0])
            branches.append(replace(mixer, caches=bool(layer.states)))
        if layer.mlp:
            compute = _mlp(load, layer, model)
            branches.append(branch(layer.mlp_norm, compute, layer.mlp_output_norm, joints[1]))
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
            caches = {
                name: Cache(stream.pools[pool].layers[at], stream.batches[stream.pools[pool].batch])
                for name, (pool, at) in places.items()
            }
            return mixer(x, caches, stream)

        return compute


def _load_mixer(load: Loader, spec: MixerSpec, model: ModelSpec) -> Mixer:
    match spec:
        case AttentionSpec():
            return _of_one_group(Attention(load, spec, model))
        case LatentAttentionSpec():
            return LatentAttention(load, spec, model)
        case CompressedAttentionSpec():
            return CompressedAttention(load, spec, model)
        case MambaSpec():
            return _of_one_group(Mamba(load, spec, model))
        case DeltaNetSpec():
            return _of_one_group(DeltaNet(load, spec, model))
        case KimiDeltaSpec():
            return _of_one_group(KimiDelta(load, spec, model))
        case ShortConvSpec():
            return _of_one_group(ShortConv(load, spec, model))


def _of_one_group(mixer: Callable[[Tensor, dict[str, Pages], Batch], Tensor]) -> Mixer:
    """For one whose states are all in one cache group, and that needs nothing else of the step."""

    def compute(x: Tensor, caches: dict[str, Cache], _: Stream) -> Tensor:
        states = {name: cache.pages for name, cache in caches.items()}
        return mixer(x, states, next(iter(caches.values())).batch)

    return compute


def _mlp(load: Loader, layer: LayerSpec, model: ModelSpec) -> Compute:
    assert layer.mlp is not None
    part = layer.mlp
    mlp = Moe(load, part, model) if isinstance(part, MoeSpec) else Mlp(load, part, model)
    if isinstance(mlp, Moe) and layer.routes_by_token:
        return lambda x, stream: mlp(x, stream.batches[0], tokens=stream.tokens)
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
