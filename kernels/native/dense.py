"""Matrices, norms and activations."""

from dataclasses import asdict

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.glu import Glu
from splitserve.kernels.library import PANEL
from splitserve.kernels.native.codes import CodePacker
from splitserve.kernels.native.program import row_fields
from splitserve.kernels.native.weights import Squeezer, panels_for, weight_fields
from splitserve.kernels.ops import PackedStack, PackedWeight


class DenseOps(Squeezer, CodePacker):
    def pack(
        self, weight: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> PackedWeight:
        dtype = dtype or weight.dtype
        bias = None if bias is None else bias.to(torch.float32, copy=True)
        squeezes = dtype == torch.bfloat16 and self.squeezes
        if squeezes and (squeezed := self._squeeze(weight.to(dtype), bias)):
            return squeezed
        stack = self.empty_stack(1, len(weight), weight.shape[1], dtype)
        self.pack_into(stack, 0, weight)
        return stack.only(bias)

    def empty_stack(self, count: int, outputs: int, inputs: int, dtype: torch.dtype) -> PackedStack:
        panels = panels_for(outputs)
        together = 2 if dtype == torch.bfloat16 else 1
        shape = (count, panels, (inputs + inputs % 2) // together, PANEL, together)
        return PackedStack(self._weights.zeros(shape, dtype), count, outputs, inputs)

    def pack_into(self, stack: PackedStack, index: int, weight: Tensor) -> None:
        stack.check(weight)
        target, rows = stack.data[index], weight.to(stack.data.dtype)
        if stack.inputs % 2:
            rows = functional.pad(rows, (0, 1))
        if target.dtype == torch.bfloat16:  # whose pairs stay together, as one word
            target, rows = target.view(torch.int32), _pairs(rows)
        self._interleave(target.squeeze(3), torch.arange(stack.outputs), rows)

    def embed(self, ids: Tensor, table: PackedWeight, first: int = 0, scale: float = 1.0) -> Tensor:
        out = self.empty(len(ids), table.inputs)
        self._call(
            "embed",
            **weight_fields(table),
            first=first,
            count=table.outputs,
            scale=float(scale),
            ids=ids,
            out=out,
            rows=len(ids),
        )
        return out

    def linear(self, x: Tensor, weight: PackedWeight, wide: bool = False) -> Tensor:
        out = self.empty(len(x), panels_for(weight.outputs) * PANEL)
        self._call(
            "linear",
            **weight_fields(weight),
            bias=weight.bias,
            outputs=weight.outputs,
            **row_fields(x=x),
            rows=len(x),
            out=out,
        )
        return out[:, : weight.outputs]

    def add_norm(
        self,
        x: Tensor | None,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        x_scale: float = 1.0,
        sum_scale: float = 1.0,
        bias: Tensor | None = None,
    ) -> Tensor:
        rows, width = residual.shape
        out = self.empty(rows, width)
        self._call(
            "add_norm",
            **row_fields(x=x, residual=residual),
            x_scale=float(x_scale),
            sum_scale=float(sum_scale),
            weight=weight,
            bias=bias,
            eps=float(eps),
            out=out,
            rows=rows,
            width=width,
        )
        return out

    def head_squares(self, x: Tensor, head_dim: int) -> Tensor:
        rows, heads = len(x), x.shape[1] // head_dim
        out = self.empty(rows, heads)
        self._call("head_squares", **row_fields(x=x), out=out, rows=rows, heads=heads, dim=head_dim)
        return out

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        (rows, width), out = x.shape, self.empty(*x.shape)
        self._call("sigmoid_gate", **row_fields(x=x, gates=gates), out=out, rows=rows, width=width)
        return out

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        (rows, width), out = logits.shape, self.empty(*logits.shape)
        fields = row_fields(x=logits)
        self._call("soft_cap", **fields, cap=float(cap), out=out, rows=rows, width=width)
        return out

    def glu(self, x: Tensor, unit: Glu) -> Tensor:
        constants = {name: float(value) for name, value in asdict(unit).items()}
        return self._activate("glu", x, x.shape[1] // 2, **constants)

    def relu_squared(self, x: Tensor) -> Tensor:
        return self._activate("relu_squared", x, x.shape[1])

    def gelu(self, x: Tensor, exact: bool = False) -> Tensor:
        return self._activate("gelu", x, x.shape[1], exact=int(exact))

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        out = self.empty(len(indices), x.shape[1])
        self._copy_rows(x, indices, out)
        return out

    def concatenate(self, parts: list[Tensor]) -> Tensor:
        widths = [part.shape[1] for part in parts]
        out = self.empty(len(parts[0]), sum(widths))
        for part, target in zip(parts, out.split_with_sizes(widths, dim=1), strict=True):
            self._copy_rows(part, None, target)
        return out

    def _copy_rows(self, x: Tensor, indices: Tensor | None, out: Tensor) -> None:
        rows, width = out.shape
        self._call("take_rows", **row_fields(x=x, out=out), indices=indices, rows=rows, width=width)

    def _activate(self, op: str, x: Tensor, width: int, **constants: float) -> Tensor:
        out = self.empty(len(x), width)
        self._call(op, **row_fields(x=x), out=out, rows=len(x), width=width, **constants)
        return out


def _pairs(rows: Tensor) -> Tensor:
    """As words, which torch views only at an even offset and stride."""
    if rows.storage_offset() % 2 or rows.stride() != (rows.shape[1], 1):
        rows = rows.clone(memory_format=torch.contiguous_format)
    return rows.view(torch.int32)
