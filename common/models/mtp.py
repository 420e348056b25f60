"""A checkpoint's multi-token-prediction module: a short decoder with the target's two tables.

Its input is a token's embedding, fused with the target's last hidden state before that token.
That state is normed in most families. With hyper-connections it is all the residual streams.
"""

from dataclasses import replace

from torch import Tensor

from splitserve.common.models.decoder import Decoder
from splitserve.common.models.hidden_states import HiddenStates
from splitserve.common.models.linear import Linear
from splitserve.common.models.loader import Loader
from splitserve.common.models.stream import PoolView, Stream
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
        self._states = HiddenStates(load.ops, spec.residual_width, max_rows)
        self._target_norm, self._before_norm = target._final_norm, mtp.before_norm
        self._embedding_norm = load.norm(mtp.embedding_norm, hidden)
        self._hidden_norm = load.norm(mtp.hidden_norm, hidden)
        self._project_streams = spec.hyper and Linear(
            load, {mtp.hidden_projection: hidden}, hidden, wide=True
        )
        inputs = hidden if spec.hyper else 2 * hidden
        self._fuse = Linear(load, {mtp.projection: hidden}, inputs, wide=True)

    def store_hidden_states(
        self, states: list[Tensor], pools: dict[str, PoolView], batches: list[Batch]
    ) -> None:
        """As part of the target's step."""
        [last], slots = states, batches[pools[HIDDEN_STATES].batch].slots
        last = last if self._before_norm else self._norm(last, self._target_norm)
        self._states.write(last, pools, slots)

    def _embed(self, tokens: Tensor, pools: dict[str, PoolView], batch: Batch) -> Tensor:
        ops, hidden = self.ops, self._spec.hidden_size
        embedded = super()._embed(tokens, pools, batch)[:, :hidden]
        embedded = self._norm(embedded, self._embedding_norm)
        states = self._states.read_previous(pools, batch)
        streams = states.chunk(states.shape[1] // hidden, dim=1)
        previous = [self._norm(stream, self._hidden_norm) for stream in streams]
        if not self._project_streams:
            return self._fuse(ops.concatenate([embedded, *previous]))
        residual = ops.concatenate(list(map(self._project_streams, previous)))
        fused = self._fuse(embedded)
        for stream in residual.chunk(len(streams), dim=1):
            ops.add_norm(fused, stream, self._hidden_norm, 1.0)  # for its float32 sum in place
        return residual

    def _logits(self, normed: Tensor, stream: Stream) -> Tensor:
        """The target must not have computed these rows, as their states are overwritten."""
        states = stream.residual if self._before_norm else normed
        self._states.write(states, stream.pools, stream.batches[0].slots)
        return super()._logits(normed, stream)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.ops.add_norm(None, x, weight, self._spec.norm_eps)
