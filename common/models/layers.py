"""The parts of a decoder layer. Each computes its column's part, and sums over the columns."""

from torch import Tensor

from splitserve.common.models.loader import Loader
from splitserve.common.models.spec import AttentionSpec, MlpSpec, ModelSpec
from splitserve.kernels.ops import Batch, HeadNorms, Pages


class Attention:
    def __init__(
        self, load: Loader, spec: AttentionSpec, model: ModelSpec, rotations: Tensor
    ) -> None:
        self._ops = load.ops
        self._collectives = load.collectives
        self._rotations = rotations
        self._scale = spec.head_dim**-0.5
        self._window = spec.window
        query_heads, kv_heads = load.partition.heads(spec.query_heads, spec.kv_heads)
        query_width, kv_width = query_heads * spec.head_dim, kv_heads * spec.head_dim
        self._qkv = load.matrix(
            {"q_proj": query_width, "k_proj": kv_width, "v_proj": kv_width},
            model.hidden_size,
            spec.qkv_bias,
        )
        self._output = load.matrix({"o_proj": model.hidden_size}, query_width, spec.output_bias)
        self._norms = None
        if spec.head_norms:
            query, key = (load.norm(name, spec.head_dim) for name in ("q_norm", "k_norm"))
            self._norms = HeadNorms(query, key, model.norm_eps)

    def __call__(self, x: Tensor, pages: Pages, batch: Batch) -> Tensor:
        ops = self._ops
        qkv = ops.linear(x, self._qkv)  # [rows, (query_heads + 2 * kv_heads) * head_dim]
        queries = ops.rope_append(qkv, pages, batch, self._rotations, self._norms)
        attended = ops.attention(queries, pages, batch, self._scale, self._window)
        return self._collectives.sum(ops.linear(attended, self._output))


class GatedMlp:
    def __init__(self, load: Loader, spec: MlpSpec, model: ModelSpec) -> None:
        self._ops = load.ops
        self._collectives = load.collectives
        width = load.partition.share(spec.width)
        self._gate_and_up = load.matrix(
            {"gate_proj": width, "up_proj": width}, model.hidden_size, spec.bias
        )
        self._down = load.matrix({"down_proj": model.hidden_size}, width, spec.bias)

    def __call__(self, x: Tensor) -> Tensor:
        ops = self._ops
        activated = ops.gated_silu(ops.linear(x, self._gate_and_up))
        return self._collectives.sum(ops.linear(activated, self._down))
