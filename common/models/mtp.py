"""A checkpoint's multi-token-prediction module: a short decoder with the target's two tables.

Its input is a token's embedding, fused with the target's last hidden state before that token.
"""

from dataclasses import replace

from torch import Tensor

from splitserve.common.models.decoder import Decoder
from splitserve.common.models.hidden_states import HiddenStates
from splitserve.common.models.linear import Linear
from splitserve.common.models.loader import Loader
from splitserve.common.models.stream import PoolView
from splitserve.common.spec.model import HIDDEN_STATES, DraftSpec
from splitserve.kernels.ops import Batch


class MtpHead(Decoder):
    token_ids = None  # its vocabulary is the target's

    def __init__(
        self, load: Loader, draft: DraftSpec, target: Decoder, _load_target: Loader, max_rows: int
    ) -> None:
        spec, mtp, hidden = draft.model, draft.model.mtp, draft.model.hidden_size
        assert mtp is not None
        load.leave(mtp.layers_module)  # it may also have further modules, and copies of the tables
        load = replace(load, norm_offset=spec.norm_offset)
        super().__init__(load, spec, tables=target.whole_tables)
        self._states = HiddenStates(load.ops, hidden, max_rows)
        self._target_norm = target._final_norm
        self._embedding_norm = load.norm(mtp.embedding_norm, hidden)
        self._hidden_norm = load.norm(mtp.hidden_norm, hidden)
        self._fuse = Linear(load, {mtp.projection: hidden}, 2 * hidden, wide=True)

    def store_hidden_states(
        self, states: list[Tensor], pools: dict[str, PoolView], batches: list[Batch]
    ) -> None:
        """As part of the target's step."""
        [last], slots = states, batches[pools[HIDDEN_STATES].batch].slots
        self._states.write(self._norm(last, self._target_norm), pools, slots)

    def _embed(self, tokens: Tensor, pools: dict[str, PoolView], batch: Batch) -> Tensor:
        embedded = self._norm(super()._embed(tokens, pools, batch), self._embedding_norm)
        previous = self._norm(self._states.read_previous(pools, batch), self._hidden_norm)
        return self._fuse(self.ops.concatenate([embedded, previous]))

    def _logits(self, normed: Tensor, pools: dict[str, PoolView], batch: Batch) -> Tensor:
        """The target must not have computed these rows, as their states are overwritten."""
        self._states.write(normed, pools, batch.slots)
        return super()._logits(normed, pools, batch)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.ops.add_norm(None, x, weight, self._spec.norm_eps)
