"""One rank's part of the forward pass of any `ModelSpec`, on any kernel back end."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache

import torch
from torch import Tensor

from splitserve.common.base.errors import StartupError
from splitserve.common.models.layers.attention import Attention
from splitserve.common.models.layers.delta_net import DeltaNet
from splitserve.common.models.layers.latent_attention import LatentAttention
from splitserve.common.models.layers.mamba import Mamba
from splitserve.common.models.layers.mlp import Mlp
from splitserve.common.models.layers.moe import Moe
from splitserve.common.models.layers.short_conv import ShortConv
from splitserve.common.models.linear import Embedding
from splitserve.common.models.loader import Loader
from splitserve.common.models.matrices import row_pieces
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
from splitserve.kernels.ops import MAX_HEAD_DIM, Batch, Pages

Mixer = Callable[[Tensor, dict[str, Pages], Batch], Tensor]


@dataclass(frozen=True, slots=True)
class PoolView:
    layers: list[Pages]  # of each of this rank's layers that keep a state there
    batch: int = 0  # which of a step's batches has the block table of its cache group


HiddenStatesHook = Callable[[list[Tensor], dict[str, PoolView], list[Batch]], None]


@dataclass(frozen=True, slots=True)
class _Branch:
    """A mixer or an MLP: it reads the normed residual stream, and its output is added to that."""

    norm: Tensor
    compute: Mixer
    pools: dict[str, str] = field(default_factory=dict)  # of each of its states


class _Tap:
    """Keeps a copy of the residual stream."""


class Decoder:
    def __init__(
        self,
        load: Loader,
        spec: ModelSpec,
        hidden_state_layers: tuple[int, ...] = (),
        tables: dict[str, Embedding] | None = None,
    ) -> None:
        """`on_hidden_states` gets the residual stream as it enters the `hidden_state_layers`.

        `tables` are embeddings that another decoder has loaded already.
        """
        _check_page_width(spec)
        names, taps = spec.names, hidden_state_layers
        load.weights.set_format(names.aliases, spec.weight_format)
        self.ops = load.ops
        self.collectives = load.collectives
        self.on_hidden_states: HiddenStatesHook | None = None
        self._spec = spec
        self._tap_order = [sorted(set(taps)).index(tap) for tap in taps]

        own, layers = load.partition.layers(len(spec.layers)), load.under(names.layers)
        self._earlier_taps = len({tap for tap in taps if tap < own.start})
        branches: list[_Branch | _Tap] = []
        for index, layer in enumerate(spec.layers):
            if index in own:
                branches += [_Tap()] * (index in taps)
                branches += _load_branches(
                    layers.under(str(names.first_layer + index)), layer, spec
                )
            else:
                layers.leave(str(index))
        for index in itertools.count(len(spec.layers)):
            if not (names.draft_marker and layers.has(f"{index}.{names.draft_marker}")):
                break
            layers.leave(str(index))
        load.weights.check_all_read(layers.prefix)
        branches += [_Tap()] * (own.stop == len(spec.layers) and own.stop in taps)
        kept = (n + 1 for n, part in enumerate(branches) if isinstance(part, _Tap) or part.pools)
        self._up_to_last_mixer = branches[: (tail := max(kept, default=0))]
        self._after_last_mixer = [part for part in branches[tail:] if isinstance(part, _Branch)]

        self.table_names = embedding, head = _embedding_and_head_names(load, spec)
        shared, shape = tables or {}, (spec.vocab_size, spec.hidden_size)
        table = cache(lambda name: shared.get(name) or Embedding(load, name, *shape))
        self._embedding = table(embedding) if own.start == 0 else None
        self._head = table(head) if own.stop == len(spec.layers) else None
        self._final_norm = load.norm(names.final_norm, spec.hidden_size) * spec.logit_scale

    @property
    def whole_tables(self) -> dict[str, Embedding]:
        """The embedding and the head by name, if this rank has all of their rows."""
        tables = zip(self.table_names, (self._embedding, self._head), strict=True)
        return {name: table for name, table in tables if table and table.is_whole}

    def __call__(
        self,
        tokens: Tensor,
        pools: dict[str, PoolView],
        batches: list[Batch],
        logit_rows: Tensor,
        logit_slots: Tensor,
    ) -> Tensor:
        """Advances every layer's state by its rows. Rank 0 gets [len(logit_rows), vocab].

        The `batches` differ only in their block tables and slots. `logit_slots` has the slots of
        the `logit_rows`, and so says which of them are padding.
        """
        ops, collectives, spec = self.ops, self.collectives, self._spec
        batches = [replace(batch, plans={}) for batch in batches]
        tapped: list[Tensor] = []
        if self._embedding is None:
            received = collectives.receive(len(tokens), (1 + self._earlier_taps) * spec.hidden_size)
            residual, *tapped = received.chunk(1 + self._earlier_taps, dim=1)  # [rows, hidden]
        else:
            residual = self._embed(tokens, pools, batches[0])
        x, unused = None, {name: iter(pool.layers) for name, pool in pools.items()}
        for branch in self._up_to_last_mixer:
            if isinstance(branch, _Tap):
                self._add_norm(x, residual, self._final_norm)
                x, copy = None, ops.empty(len(residual), spec.hidden_size, torch.float32)
                ops.call_out(Tensor.copy_, copy, residual)
                tapped.append(copy)
                continue
            states = {state: next(unused[pool]) for state, pool in branch.pools.items()}
            batch = batches[next((pools[pool].batch for pool in branch.pools.values()), 0)]
            x = branch.compute(self._add_norm(x, residual, branch.norm), states, batch)
        if self.on_hidden_states is not None:
            self.on_hidden_states([tapped[n] for n in self._tap_order], pools, batches)
        batch = batches[0]
        if self._head is not None:
            # Nothing from here on is cached, so only the rows that need logits go on.
            x = None if x is None else ops.take_rows(x, logit_rows)
            residual = ops.take_rows(residual, logit_rows)
            batch = replace(batch, slots=logit_slots)
        for branch in self._after_last_mixer:
            x = branch.compute(self._add_norm(x, residual, branch.norm), {}, batch)
        # Every stage adds its last output by this op, so that stages change no rounding.
        normed = self._add_norm(x, residual, self._final_norm)
        if self._head is None:
            collectives.send_onward(residual, *tapped)
            return ops.empty(0, spec.vocab_size, torch.float32)
        return self._logits(normed, pools, batch)

    def _embed(self, tokens: Tensor, pools: dict[str, PoolView], batch: Batch) -> Tensor:
        """Starts the residual stream. A draft head extends this, and `_logits`."""
        assert self._embedding is not None
        return self._embedding.embed(tokens, self._spec.embedding_scale)

    def _logits(self, normed: Tensor, pools: dict[str, PoolView], batch: Batch) -> Tensor:
        assert self._head is not None
        return self._head.logits(normed)

    def _add_norm(self, x: Tensor | None, residual: Tensor, norm: Tensor) -> Tensor:
        return self.ops.add_norm(x, residual, norm, self._spec.norm_eps, self._spec.branch_scale)


def _load_branches(load: Loader, spec: LayerSpec, model: ModelSpec) -> Iterator[_Branch]:
    if spec.mixer:
        norm = load.norm(spec.mixer_norm, model.hidden_size)
        pools = {name: model.pools[name, state] for name, state in spec.states.items()}
        yield _Branch(norm, _load_mixer(load, spec.mixer, model), pools)
    if part := spec.mlp:
        norm = load.norm(spec.mlp_norm, model.hidden_size)
        mlp = Moe(load, part, model) if isinstance(part, MoeSpec) else Mlp(load, part, model)
        yield _Branch(norm, lambda x, _states, batch: mlp(x, batch))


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


def _check_page_width(spec: ModelSpec) -> None:
    width = max((state.width for _, state in spec.pools if state.retention.paged), default=0)
    if width > MAX_HEAD_DIM:
        raise StartupError(
            f"a head_dim or a latent of {width} is not supported. "
            f"Use a model with {MAX_HEAD_DIM} or less."
        )


def _embedding_and_head_names(load: Loader, spec: ModelSpec) -> tuple[str, str]:
    names = [spec.names.embedding, spec.names.head]
    if spec.tied_embeddings:
        # A tied pair is saved under either name or both. Two that differ were trained apart.
        names = [name for name in names if load.has(f"{name}.weight")] or names
        if len(names) == 2 and all(
            torch.equal(*(load.read({name: rows}, "weight", spec.hidden_size) for name in names))
            for rows in row_pieces(load.partition.share(spec.vocab_size), spec.hidden_size)
        ):
            names.pop()
    return names[0], names[-1]
