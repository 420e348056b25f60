"""Attention with grouped queries."""

from torch import Tensor

from splitserve.common.models.linear import Linear
from splitserve.common.models.loader import Loader
from splitserve.common.spec.model import KV, AttentionSpec, ModelSpec
from splitserve.kernels.ops import Batch, HeadNorms, Pages


class Attention:
    def __init__(
        self, load: Loader, spec: AttentionSpec, model: ModelSpec, input_width: int | None = None
    ) -> None:
        load = load.under(spec.module)
        self._ops = load.ops
        self._rotations = load.rotations(spec.rope, spec.head_dim) if spec.rope else None
        self._scale = spec.scale or spec.head_dim**-0.5
        self._spec = spec
        query_heads, kv_heads = load.partition.heads(spec.query_heads, spec.kv_heads)
        query_width, kv_width = query_heads * spec.head_dim, kv_heads * spec.head_dim
        self._qkv = Linear(
            load.sparing("v_proj"),
            {"q_proj": query_width, "k_proj": kv_width, "v_proj": kv_width},
            input_width or model.hidden_size,
            spec.qkv_bias,
        )
        self._output = Linear(load, {"o_proj": model.hidden_size}, query_width, spec.output_bias)
        self._norms = None
        if spec.head_norms:
            query, key = (load.norm(name, spec.head_dim) for name in ("q_norm", "k_norm"))
            self._norms = HeadNorms(query, key, model.norm_eps)

    def __call__(self, x: Tensor, states: dict[str, Pages], batch: Batch) -> Tensor:
        ops, pages, spec = self._ops, states[KV], self._spec
        qkv = self._qkv(x)  # [rows, (query_heads + 2 * kv_heads) * head_dim]
        queries = ops.rope_append(qkv, pages, batch, self._rotations, self._norms)
        attended = ops.attention(
            queries, pages, batch, self._scale, spec.window, first_position=spec.first_position
        )
        return self._output(attended)
