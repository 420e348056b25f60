"""An EAGLE-3 head: it predicts the token after x[p] from x[p] and the target's features at p - 1.

Features are the hidden states of a few of the target's layers, fused into one.
"""

import torch
from torch import Tensor

from splitserve.common.base.errors import StartupError
from splitserve.common.models.decoder import Decoder
from splitserve.common.models.hidden_states import HiddenStates
from splitserve.common.models.layers.attention import Attention
from splitserve.common.models.layers.mlp import Mlp
from splitserve.common.models.linear import Embedding, Linear
from splitserve.common.models.loader import Loader
from splitserve.common.models.stream import PoolView
from splitserve.common.spec.families.eagle3 import EagleSpec
from splitserve.common.spec.model import HIDDEN_STATES, KV, AttentionSpec, MlpSpec, ModelSpec
from splitserve.kernels.ops import Batch


class EagleHead:
    def __init__(
        self, load: Loader, eagle: EagleSpec, target: Decoder, load_target: Loader, max_rows: int
    ) -> None:
        spec, hidden, inputs = eagle.model, eagle.model.hidden_size, len(eagle.hidden_state_layers)
        load.weights.set_format(spec.names.aliases, spec.weight_format)
        self.ops = load.ops
        self.collectives = load.collectives
        self._eagle = eagle
        self._spec = spec
        self._features = HiddenStates(load.ops, hidden, max_rows)

        self._fuse = Linear(load, {"fc": hidden}, inputs * hidden)
        self._input_norms: list[Tensor] = []
        if eagle.norms_inputs == "together":
            self._input_norms = [load.norm("input_norm", inputs * hidden)]
        elif eagle.norms_inputs == "apart":
            self._input_norms = [load.norm(f"fc_norm.{n}", hidden) for n in range(inputs)]

        self._feature_norm = load.norm("layers.0.hidden_norm", hidden)
        self._layers = []
        for index, layer in enumerate(spec.layers):
            assert isinstance(layer.mixer, AttentionSpec)
            assert isinstance(layer.mlp, MlpSpec)
            own, width = load.under(f"layers.{index}"), hidden if index else 2 * hidden
            attention = Attention(own, layer.mixer, spec, width)
            norms = own.norm(layer.mixer_norm, hidden), own.norm(layer.mlp_norm, hidden)
            pool = spec.pools[KV, layer.states[KV]]  # layers that differ in window have one each
            self._layers.append((attention, pool, Mlp(own, layer.mlp, spec), *norms))
        load.weights.check_all_read("layers.")
        self._final_norm = load.norm("norm", hidden)

        self.token_ids = ids = _token_ids(load, eagle.vocab_size, spec.vocab_size)
        self.embedding = _embedding(load, spec, target, load_target)
        if load.has("lm_head.weight") or not load_target.has(f"{target.table_names[1]}.weight"):
            self._head = Embedding(load, "lm_head", eagle.vocab_size, hidden)
        else:
            name, order = target.table_names[1], None if ids is None else ids.cpu()
            self._head = Embedding(load_target, name, spec.vocab_size, hidden, order)

    def store_hidden_states(
        self, states: list[Tensor], pools: dict[str, PoolView], batches: list[Batch]
    ) -> None:
        """As part of the target's step."""
        if self._eagle.norms_inputs == "apart":
            states = [
                self._add_norm(None, *pair) for pair in zip(states, self._input_norms, strict=True)
            ]
        joined = self._side_by_side(states)
        if self._eagle.norms_inputs == "together":
            joined = self._add_norm(None, joined, self._input_norms[0])
        self._features.write(self._fuse(joined), pools, batches[pools[HIDDEN_STATES].batch].slots)

    def __call__(
        self,
        tokens: Tensor,
        pools: dict[str, PoolView],
        batches: list[Batch],
        logit_rows: Tensor,
        logit_slots: Tensor,
    ) -> Tensor:
        """[len(logit_rows), its own vocabulary]. The target must not have computed those rows."""
        [batch], unused = batches, {name: iter(pool.layers) for name, pool in pools.items()}
        ops, x, residual = self.ops, None, self._features.read_previous(pools, batch)
        for attention, pool, mlp, mixer_norm, mlp_norm in self._layers:
            if x is None:
                normed = self._add_norm(None, residual, self._feature_norm)
                embedded = self._add_norm(None, self.embedding.embed(tokens), mixer_norm)
                x = self._side_by_side([embedded, normed])
                if self._eagle.norms_residual:
                    ops.call_out(_copy, residual, normed)
            else:
                x = self._add_norm(x, residual, mixer_norm)
            x = attention(x, {KV: next(unused[pool])}, batch)
            x = mlp(self._add_norm(x, residual, mlp_norm), batch)
        assert x is not None
        residual = ops.take_rows(residual, logit_rows)
        normed = self._add_norm(ops.take_rows(x, logit_rows), residual, self._final_norm)
        self._features.write(normed if self._eagle.norms_output else residual, pools, logit_slots)
        return self._head.logits(normed)

    def _side_by_side(self, parts: list[Tensor]) -> Tensor:
        joined = self.ops.empty(len(parts[0]), sum(part.shape[1] for part in parts))
        self.ops.call_out(_copy, joined, *parts)
        return joined

    def _add_norm(self, x: Tensor | None, residual: Tensor, norm: Tensor) -> Tensor:
        return self.ops.add_norm(x, residual, norm, self._spec.norm_eps)


def _copy(target: Tensor, *parts: Tensor) -> None:
    for columns, part in zip(target.chunk(len(parts), dim=1), parts, strict=True):
        columns.copy_(part)


def _token_ids(load: Loader, count: int, vocab_size: int) -> Tensor | None:
    """The target's id for each of the head's logits. None if they are the same."""
    if count == vocab_size and not load.has("d2t"):
        return None
    offsets = load.weights.read_integers("d2t", count).tolist()
    ids = [n + offset for n, offset in enumerate(offsets)]
    if min(ids) < 0 or max(ids) >= vocab_size or len(set(ids)) < count:
        raise StartupError(
            f"its d2t does not map to {count} of the target's {vocab_size} tokens. "
            "Use one made for this model."
        )
    return torch.tensor(ids).to(load.ops.device)


def _embedding(load: Loader, spec: ModelSpec, target: Decoder, load_target: Loader) -> Embedding:
    """The target's, unless the head has a different one. Training may leave zeros in its place."""
    shape, name = (spec.vocab_size, spec.hidden_size), target.table_names[0]
    if load.has("embed_tokens.weight"):
        own = load.weights.read("embed_tokens.weight", *shape)
        targets = load_target.weights.read(f"{name}.weight", *shape).to(own.dtype)
        if own.any() and not torch.equal(own, targets):
            return Embedding(load, "embed_tokens", *shape)
    return target.whole_tables.get(name) or Embedding(load_target, name, *shape)
