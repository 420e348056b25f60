"""The ops on the C kernels: batch-invariant, threaded, and free of the GIL."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.host_memory import ActivationPool, Slabs, alias
from splitserve.kernels.library import Call, Field, Library
from splitserve.kernels.ops import Batch, Draws, HeadNorms, PackedWeight, Pages

# As in csrc/calls.h.
_PANEL = 16
_PANEL_GROUP = 4
_DTYPE_IDS = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.float8_e4m3fn: 3,
    torch.float8_e5m2: 4,
    torch.int8: 5,
}


@dataclass(slots=True)
class _Recording:
    allocate: Callable[[int, int], Tensor]
    steps: list[Callable[[], None]] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)  # since the last step

    def end_segment(self, library: Library) -> None:
        if self.calls:
            self.steps.append(library.link(self.calls))
            self.calls = []


@dataclass(frozen=True, slots=True)
class _Replay:
    steps: list[Callable[[], None]]
    result: Tensor
    compute: Callable[[], Tensor]  # holds the tensors whose addresses were recorded

    def __call__(self) -> Tensor:
        for step in self.steps:
            step()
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

    def embed(self, ids: Tensor, table: PackedWeight, first: int = 0) -> Tensor:
        out = self.empty(len(ids), table.inputs)
        self._call(
            "embed",
            **_weight_fields(table),
            first=first,
            count=table.outputs,
            ids=ids,
            out=out,
            rows=len(ids),
        )
        return out

    def linear(self, x: Tensor, weight: PackedWeight) -> Tensor:
        out = self.empty(len(x), len(weight.data) * _PANEL)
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
        out = self.empty(rows, width)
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
        out = self.empty(rows, width)
        self._call("gated_silu", x=x, x_stride=x.stride(0), out=out, rows=rows, width=width)
        return out

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        rows, width = len(indices), x.shape[1]
        out = self.empty(rows, width)
        self._call(
            "take_rows", x=x, x_stride=x.stride(0), indices=indices, out=out, rows=rows, width=width
        )
        return out

    def rope_append(
        self, qkv: Tensor, pages: Pages, batch: Batch, rotations: Tensor, norms: HeadNorms | None
    ) -> Tensor:
        _, kv_heads, _, _, head_dim = pages.data.shape
        query_heads = qkv.shape[1] // head_dim - 2 * kv_heads
        queries = self.empty(len(qkv), query_heads * head_dim)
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
        self, queries: Tensor, pages: Pages, batch: Batch, scale: float, window: int | None
    ) -> Tensor:
        out = self.empty(*queries.shape)
        self._call(
            "attention",
            **_page_fields(pages),
            queries=queries,
            query_heads=queries.shape[1] // pages.data.shape[-1],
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

    def copy_tokens(
        self, source: Pages, source_slots: Tensor, target: Pages, target_slots: Tensor
    ) -> None:
        sizes = [(*side.data.shape[1:3], side.data.shape[4]) for side in (source, target)]
        if sizes[0] != sizes[1] or len(source_slots) != len(target_slots):
            raise ValueError("both sides of a copy need the same tokens, heads, planes and width")
        self._call(
            "copy_tokens",
            **_page_fields(source, "source_"),
            **_page_fields(target, "target_"),
            source_slots=source_slots,
            target_slots=target_slots,
            tokens=len(source_slots),
        )

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        rows, vocab = logits.shape
        weights = self.empty(rows, vocab + -vocab % _PANEL)
        out = self.empty(rows, 1).view(torch.int32)[:, 0]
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
        out = self.empty(1, len(logits))[0]
        self._call("log_sum_exp", **_logit_fields(logits), out=out)
        return out

    def call_out(self, function: Callable[..., None], *tensors: Tensor) -> None:
        if recording := self._thread.recording:
            recording.end_segment(self._library)
            recording.steps.append(partial(function, *map(alias, tensors)))
        else:
            function(*tensors)

    def capture(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        self._thread.recording = recording = _Recording(self._activations.allocator())
        try:
            result = compute()
        finally:
            self._thread.recording = None
        recording.end_segment(self._library)
        return _Replay(recording.steps, result, compute)

    def empty(self, rows: int, width: int) -> Tensor:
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


def _page_fields(pages: Pages, prefix: str = "") -> dict[str, Field]:
    data, scales = pages.data, pages.scales
    if (scales is not None) != (data.itemsize == 1):
        raise ValueError(f"pages of {data.dtype} {'need' if scales is None else 'take no'} scales")
    _, heads, planes, block_size, width = data.shape
    fields: dict[str, Field] = {
        "data": data,
        **{f"stride_{dim}": data.stride(dim) for dim in range(3)},
        "scales": scales,
        **{f"scale_stride_{dim}": 0 if scales is None else scales.stride(dim) for dim in range(3)},
        "dtype": _DTYPE_IDS[data.dtype],
        "heads": heads,
        "planes": planes,
        "block_size": block_size,
        "width": width,
    }
    return {prefix + name: value for name, value in fields.items()}


def _logit_fields(logits: Tensor) -> dict[str, Field]:
    rows, vocab = logits.shape
    return {"logits": logits, "stride": logits.stride(0), "rows": rows, "vocab": vocab}
