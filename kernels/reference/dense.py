"""Matrices, norms and activations."""

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.ops import CPU, PackedStack, PackedWeight


class DenseOps:
    activation_dtype = torch.float32

    def __init__(self, device: torch.device = CPU) -> None:
        self.name = "torch" if device.type == "cpu" else f"torch-{device.type}"
        self.device = device

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> PackedWeight:
        bias = None if bias is None else bias.to(self.device, torch.float32)
        return PackedWeight(weight.to(self.device), bias, *weight.shape)

    def empty_stack(self, count: int, outputs: int, inputs: int, dtype: torch.dtype) -> PackedStack:
        data = torch.zeros(count, outputs, inputs, dtype=dtype, device=self.device)
        return PackedStack(data, count, outputs, inputs)

    def pack_into(self, stack: PackedStack, index: int, weight: Tensor) -> None:
        stack.data[index].copy_(weight)

    def empty(self, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(rows, width, dtype=dtype or torch.float32, device=self.device)

    def embed(self, ids: Tensor, table: PackedWeight, first: int = 0, scale: float = 1.0) -> Tensor:
        held = (ids >= first) & (ids < first + table.outputs)
        out = ids.new_zeros(len(ids), table.inputs, dtype=torch.float32)
        out[held] = table.data[ids[held] - first].float() * scale
        return out

    def linear(self, x: Tensor, weight: PackedWeight, wide: bool = False) -> Tensor:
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
