"""One rank's part of the forward pass of any `ModelSpec`, on any kernel back end."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from splitserve.common.base.errors import StartupError
from splitserve.common.models.adapter_sites import linear_site
from splitserve.common.models.branches import BranchLoader
from splitserve.common.models.layers.hyper_connection import HyperConnection
from splitserve.common.models.layers.layer_inputs import LayerInputs
from splitserve.common.models.linear import Embedding
from splitserve.common.models.loader import Loader
from splitserve.common.models.matrices import row_pieces
from splitserve.common.models.stream import Branch, ImageRows, PoolView, Stream
from splitserve.common.models.tower import Tower
from splitserve.common.spec.model import ModelSpec
from splitserve.kernels.ops import MAX_HEAD_DIM, Batch

HiddenStatesHook = Callable[[list[Tensor], dict[str, PoolView], list[Batch]], None]


class _Tap:
    """Keeps a copy of the residual stream."""


@dataclass(frozen=True, slots=True)
class _DeepFeatures:
    """Adds a plane of the images' features to the residual stream."""

    plane: int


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
        load = replace(load, norm_offset=spec.norm_offset)
        self.ops = load.ops
        self.collectives = load.collectives
        self.adapters = load.adapters
        self.on_hidden_states: HiddenStatesHook | None = None
        self.tower: Tower | None = None  # on the rank that encodes images
        self._spec = spec
        self._blank_token = load.vision.blank_token if load.vision else 0
        self._routes = load.routes
        self._tap_order = [sorted(set(taps)).index(tap) for tap in taps]

        own, layers = load.partition.layers(spec), load.under(names.layers)
        self._earlier_taps = len({tap for tap in taps if tap < own.start})
        self._earlier_routes = sum(layer.routed for layer in spec.layers[: own.start])
        self._earlier_routes *= load.routes is not None
        self._routes_by_token = any(layer.routes_by_token for layer in spec.layers)
        reused = [layer.reused_entries for layer in spec.layers] + [0]
        self._earlier_choice, self._passes_choice = reused[own.start], bool(reused[own.stop])
        branches: list[Branch | _Tap | _DeepFeatures] = []
        load_branches = BranchLoader(spec)
        for index, layer in enumerate(spec.layers):
            if index in own:
                branches += [_Tap()] * (index in taps)
                module = layers.under(str(names.first_layer + index))
                branches += load_branches(module, layer, index - own.start)
                if load.vision and index + 1 < load.vision.planes:
                    branches.append(_DeepFeatures(index + 1))
            else:
                layers.leave(str(index))
        for index in itertools.count(len(spec.layers)):
            if not (names.draft_marker and layers.has(f"{index}.{names.draft_marker}")):
                break
            layers.leave(str(index))
        load.weights.check_all_read(layers.prefix)
        branches += [_Tap()] * (own.stop == len(spec.layers) and own.stop in taps)
        kept = (n + 1 for n, b in enumerate(branches) if not isinstance(b, Branch) or b.caches)
        self._up_to_last_state = branches[: (tail := max(kept, default=0))]
        self._after_last_state = [part for part in branches[tail:] if isinstance(part, Branch)]

        self.table_names = embedding, head = _embedding_and_head_names(load, spec)
        shared, shape = tables or {}, (spec.vocab_size, spec.hidden_size)
        table = cache(lambda name: shared.get(name) or Embedding(load, name, *shape))
        self._is_first = own.start == 0
        self._embedding = table(embedding) if self._is_first or spec.layer_inputs else None
        self._layer_inputs = LayerInputs(load, spec, own) if spec.layer_inputs else None
        self._head = table(head) if own.stop == len(spec.layers) else None
        # Its own name, as a tied head is adapted without the embedding.
        outputs = {names.head: load.partition.share(spec.vocab_size)}
        self._head_site = linear_site(load, outputs, spec.hidden_size) if self._head else None
        self._final_norm = load.norm(names.final_norm, spec.hidden_size) * spec.logit_scale
        self._final_connection = None
        if spec.hyper:
            self._final_connection = HyperConnection(load, names.final_connection, spec, False)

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
        images: ImageRows | None = None,
    ) -> Tensor:
        """Advances every layer's state by its rows. Rank 0 gets [len(logit_rows), vocab].

        If routes are recorded, more columns follow with the bits of each layer's expert ids.

        The `batches` differ only in their block tables and slots. `logit_slots` has the slots of
        the `logit_rows`, and so says which of them are padding.
        """
        ops, collectives, spec = self.ops, self.collectives, self._spec
        batches = [replace(batch, plans={}) for batch in batches]
        tapped: list[Tensor] = []
        routes = [] if self._routes is None else self._routes
        routes.clear()

        def embed() -> Tensor:
            embedded = self._embed(tokens, pools, batches[0])
            return images.over(ops, 0, spec.hidden_size, embedded) if images else embedded

        choice = None
        if self._is_first:
            residual = embed()  # [rows, residual_width]
        else:
            widths = [spec.residual_width] * (1 + self._earlier_taps)
            widths += [self._earlier_choice, self._earlier_routes]
            received = collectives.receive(len(tokens), sum(widths))
            residual, *tapped, bits, earlier = received.split_with_sizes(widths, dim=1)
            choice = bits.view(torch.int32) if self._earlier_choice else None
            routes += [earlier] * bool(self._earlier_routes)
        stream = Stream(ops, spec, pools, batches, residual, chosen=choice)
        stream.tokens = tokens if self._routes_by_token else None
        if self._layer_inputs:
            looked_up = images.blanked(ops, tokens, self._blank_token) if images else tokens
            embedded = residual if self._is_first else embed()
            stream.layer_inputs = self._layer_inputs(looked_up, embedded)
        for branch in self._up_to_last_state:
            if isinstance(branch, _Tap):
                stream.normed(self._final_norm, self._final_connection)
                tapped.append(copy := ops.empty(len(residual), spec.residual_width, torch.float32))
                ops.call_out(Tensor.copy_, copy, residual)
            elif isinstance(branch, Branch):
                stream.run(branch)
            elif images:
                stream.add(images.over(ops, branch.plane, spec.hidden_size), self._final_norm)
        if self.on_hidden_states is not None:
            self.on_hidden_states([tapped[n] for n in self._tap_order], pools, batches)
        if self._head is not None:
            # Nothing from here on is cached, so only the rows that need logits go on.
            attends = any(layer.shares_states for layer in spec.layers)
            stream.keep_rows(logit_rows, logit_slots, attends)
            self.adapters.keep_logit_rows()
            routes[:] = [ops.take_rows(ids, logit_rows) for ids in routes]
        for branch in self._after_last_state:
            stream.run(branch)
        # Every stage adds its last output by this op, so that stages change no rounding.
        normed = stream.normed(self._final_norm, self._final_connection)
        chosen, routes[:] = routes[:], []
        if self._head is None:
            if self._passes_choice and stream.chosen is not None:
                tapped.append(stream.chosen.view(torch.float32))
            collectives.send_onward(residual, *tapped, *chosen)
            return ops.empty(0, spec.vocab_size, torch.float32)
        logits = self._logits(normed, stream)
        return ops.concatenate([logits, *chosen]) if chosen and len(logits) else logits

    def _embed(self, tokens: Tensor, pools: dict[str, PoolView], batch: Batch) -> Tensor:
        """Starts the residual stream. A draft head extends this, and `_logits`."""
        assert self._embedding is not None
        return self._in_every_stream(self._embedding.embed(tokens, self._spec.embedding_scale))

    def _in_every_stream(self, x: Tensor) -> Tensor:
        return self.ops.concatenate([x] * self._spec.hyper.streams) if self._spec.hyper else x

    def _logits(self, normed: Tensor, stream: Stream) -> Tensor:
        assert self._head is not None
        logits, cap = self._head.logits(normed, self._head_site), self._spec.logit_cap
        return self.ops.soft_cap(logits, cap) if cap else logits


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
