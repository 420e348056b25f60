"""Matrices, norms and activations."""

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.ops import PackedStack, PackedWeight


class DenseOps:
    def pack(self, weight: Tensor, bias: Tensor | None = None) -> PackedWeight:
        return PackedWeight(weight, None if bias is None else bias.float(), *weight.shape)

    def empty_stack(self, count: int, outputs: int, inputs: int, dtype: torch.dtype) -> PackedStack:
        return PackedStack(torch.zeros(count, outputs, inputs, dtype=dtype), count, outputs, inputs)

    def pack_into(self, stack: PackedStack, index: int, weight: Tensor) -> None:
        stack.data[index] = weight

    def empty(self, rows: int, width: int) -> Tensor:
        return torch.empty(rows, width, dtype=torch.float32)

    def embed(self, ids: Tensor, table: PackedWeight, first: int = 0, scale: float = 1.0) -> Tensor:
        held = (ids >= first) & (ids < first + table.outputs)
        out = torch.zeros(len(ids), table.inputs, dtype=torch.float32)
        out[held] = table.data[ids[held] - first].float() * scale
        return out

    def linear(self, x: Tensor, weight: PackedWeight) -> Tensor:
        out = functional.linear(x.to(weight.data.dtype), weight.data).float()
        return out if weight.bias is None else out + weight.bias

    def head_linear(self, x: Tensor, stack: PackedStack) -> Tensor:
        heads = torch.unflatten(x, 1, (stack.count, -1))[..., : stack.inputs]
        out = torch.einsum("rhi,hoi->rho", heads.to(stack.data.dtype), stack.data)
        return out.float().flatten(1)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def add_norm(
        self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float, x_scale: float = 1.0
    ) -> Tensor:
        if x is not None:
            residual += x * x_scale
        return functional.rms_norm(residual, weight.shape, weight, eps)

    def gated_silu(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, dim=-1)
        return functional.silu(gate) * value

    def relu_squared(self, x: Tensor) -> Tensor:
        return x.relu().square()

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        return x[indices]
