"""The ops on the C kernels: batch-invariant, threaded, and free of the GIL."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.host_memory import ActivationPool, Slabs
from splitserve.kernels.library import Call, Field, Library
from splitserve.kernels.ops import Batch, Draws, HeadNorms, PackedWeight

# As in csrc/calls.h.
_PANEL = 16
_PANEL_GROUP = 4
_DTYPE_IDS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


@dataclass(slots=True)
class _Recording:
    allocate: Callable[[int, int], Tensor]
    calls: list[Call] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _Replay:
    run: Callable[[], None]
    result: Tensor
    compute: Callable[[], Tensor]  # holds the tensors whose addresses were recorded

    def __call__(self) -> Tensor:
        self.run()
        return self.result


class _ThreadState(threading.local):
    recording: _Recording | None = None


class NativeOps:
    def __init__(self, library: Library) -> None:
        self.name = f"native-{library.isa}"
        self._library = library
        self._weights = Slabs()
        self._activations = ActivationPool()
        self._thread = _ThreadState()

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> PackedWeight:
        outputs, inputs = weight.shape
        extra_outputs, extra_inputs = -outputs % (_PANEL * _PANEL_GROUP), inputs % 2
        if extra_outputs or extra_inputs:
            weight = functional.pad(weight, (0, extra_inputs, 0, extra_outputs))
        together = 2 if weight.dtype == torch.bfloat16 else 1
        panels = weight.reshape(len(weight) // _PANEL, _PANEL, -1, together).transpose(1, 2)
        data = self._weights.zeros(panels.shape, weight.dtype).copy_(panels)
        if bias is not None:
            bias = functional.pad(bias.float(), (0, extra_outputs))
        return PackedWeight(data, bias, outputs, inputs)

    def embed(self, ids: Tensor, table: PackedWeight) -> Tensor:
        out = self._empty(len(ids), table.inputs)
        self._call("embed", **_weight_fields(table), ids=ids, out=out, rows=len(ids))
        return out

    def linear(self, x: Tensor, weight: PackedWeight) -> Tensor:
        out = self._empty(len(x), len(weight.data) * _PANEL)
        self._call(
            "linear",
            **_weight_fields(weight),
            bias=weight.bias,
            x=x,
            x_stride=x.stride(0),
            rows=len(x),
            out=out,
        )
        return out[:, : weight.outputs]

    def add_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        rows, width = residual.shape
        out = self._empty(rows, width)
        self._call(
            "add_norm",
            x=x,
            x_stride=0 if x is None else x.stride(0),
            residual=residual,
            weight=weight,
            eps=float(eps),
            out=out,
            rows=rows,
            width=width,
        )
        return out

    def gated_silu(self, x: Tensor) -> Tensor:
        rows, width = len(x), x.shape[1] // 2
        out = self._empty(rows, width)
        self._call("gated_silu", x=x, x_stride=x.stride(0), out=out, rows=rows, width=width)
        return out

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        rows, width = len(indices), x.shape[1]
        out = self._empty(rows, width)
        self._call(
            "take_rows", x=x, x_stride=x.stride(0), indices=indices, out=out, rows=rows, width=width
        )
        return out

    def rope_append(
        self, qkv: Tensor, pages: Tensor, batch: Batch, rotations: Tensor, norms: HeadNorms | None
    ) -> Tensor:
        _, kv_heads, _, _, head_dim = pages.shape
        query_heads = qkv.shape[1] // head_dim - 2 * kv_heads
        queries = self._empty(len(qkv), query_heads * head_dim)
        self._call(
            "rope_append",
            **_page_fields(pages),
            qkv=qkv,
            qkv_stride=qkv.stride(0),
            rows=len(qkv),
            query_heads=query_heads,
            positions=batch.positions,
            slots=batch.slots,
            rotations=rotations,
            query_norm=norms.query if norms else None,
            key_norm=norms.key if norms else None,
            eps=float(norms.eps if norms else 0),
            queries=queries,
        )
        return queries

    def attention(
        self, queries: Tensor, pages: Tensor, batch: Batch, scale: float, window: int | None
    ) -> Tensor:
        out = self._empty(*queries.shape)
        self._call(
            "attention",
            **_page_fields(pages),
            queries=queries,
            query_heads=queries.shape[1] // pages.shape[-1],
            sequences=len(batch.table_starts),
            row_starts=batch.row_starts,
            positions=batch.positions,
            table_starts=batch.table_starts,
            block_table=batch.block_table,
            scale=float(scale),
            window=window or 0,
            out=out,
        )
        return out

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        rows, vocab = logits.shape
        weights = self._empty(rows, vocab + -vocab % _PANEL)
        out = self._empty(1, rows).view(torch.int32)[0]
        self._call(
            "sample",
            **_logit_fields(logits),
            temperature=draws.temperature,
            top_p=draws.top_p,
            top_k=draws.top_k,
            keys=draws.keys,
            weights=weights,
            out=out,
        )
        return out

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        out = self._empty(1, len(logits))[0]
        self._call("log_sum_exp", **_logit_fields(logits), out=out)
        return out

    def capture(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        self._thread.recording = recording = _Recording(self._activations.allocator())
        try:
            result = compute()
        finally:
            self._thread.recording = None
        return _Replay(self._library.link(recording.calls), result, compute)

    def _empty(self, rows: int, width: int) -> Tensor:
        if recording := self._thread.recording:
            return recording.allocate(rows, width)
        return torch.empty(rows, width, dtype=torch.float32)

    def _call(self, op: str, **fields: Field) -> None:
        """The fields come in the order of the op's struct."""
        call = self._library.encode(op, fields.values())
        if recording := self._thread.recording:
            recording.calls.append(call)
        else:
            self._library.link([call])()


def _weight_fields(weight: PackedWeight) -> dict[str, Field]:
    return {
        "data": weight.data,
        "dtype": _DTYPE_IDS[weight.data.dtype],
        "inputs": weight.inputs,
        "panels": len(weight.data),
    }


def _page_fields(pages: Tensor) -> dict[str, Field]:
    _, heads, _, block_size, head_dim = pages.shape
    return {
        "data": pages,
        "dtype": _DTYPE_IDS[pages.dtype],
        "block_stride": pages.stride(0),
        "head_stride": pages.stride(1),
        "heads": heads,
        "block_size": block_size,
        "head_dim": head_dim,
    }


def _logit_fields(logits: Tensor) -> dict[str, Field]:
    rows, vocab = logits.shape
    return {"logits": logits, "stride": logits.stride(0), "rows": rows, "vocab": vocab}
