"""Matrices, norms and activations."""

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.glu import Glu
from splitserve.kernels.ops import CPU, PackedStack, PackedWeight
from splitserve.kernels.packing import empty_codes, parts_to_store
from splitserve.kernels.quantised import Factor, Quantised


class DenseOps:
    activation_dtype = torch.float32

    def __init__(self, device: torch.device = CPU) -> None:
        self.name = "torch" if device.type == "cpu" else f"torch-{device.type}"
        self.device = device

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> PackedWeight:
        stack = self.empty_stack(1, len(weight), weight.shape[1], dtype or weight.dtype)
        self.pack_into(stack, 0, weight)
        return stack.only(None if bias is None else bias.to(self.device, torch.float32))

    def empty_stack(self, count: int, outputs: int, inputs: int, dtype: torch.dtype) -> PackedStack:
        data = torch.zeros(count, outputs, inputs, dtype=dtype, device=self.device)
        return PackedStack(data, count, outputs, inputs)

    def pack_into(self, stack: PackedStack, index: int, weight: Tensor) -> None:
        stack.check(weight)
        stack.data[index].copy_(weight)

    def empty_quantised(self, count: int, outputs: int, like: Quantised) -> PackedStack:
        def room(rows: Tensor) -> Tensor:
            return torch.zeros(count, outputs, rows.shape[1], dtype=rows.dtype, device=self.device)

        codes = empty_codes(like, count, like.codes.shape[1], room, self.device)
        return PackedStack(room(like.codes), count, outputs, like.inputs, codes)

    def pack_rows(self, stack: PackedStack, index: int, rows: Tensor, part: Quantised) -> None:
        for target, values in parts_to_store(stack, index, part, part.codes):
            target[rows] = values

    def empty(self, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(rows, width, dtype=dtype or torch.float32, device=self.device)

    def embed(self, ids: Tensor, table: PackedWeight, first: int = 0, scale: float = 1.0) -> Tensor:
        held = (ids >= first) & (ids < first + table.outputs)
        out = ids.new_zeros(len(ids), table.inputs, dtype=torch.float32)
        out[held] = matrices_of(table, ids[held] - first).float() * scale
        return out

    def linear(self, x: Tensor, weight: PackedWeight, wide: bool = False) -> Tensor:
        matrix = matrices_of(weight)
        out = functional.linear(x.to(matrix.dtype), matrix).float()
        return out if weight.bias is None else out + weight.bias

    def head_linear(self, x: Tensor, stack: PackedStack) -> Tensor:
        heads = torch.unflatten(x, 1, (stack.count, -1))[..., : stack.inputs]
        matrices = matrices_of(stack)
        out = torch.einsum("rhi,hoi->rho", heads.to(matrices.dtype), matrices)
        return out.float().flatten(1)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def concatenate(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, dim=1)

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
        if x is not None:
            residual.add_(x * x_scale).mul_(sum_scale)
        if bias is not None:
            return functional.layer_norm(residual, weight.shape, weight, bias, eps)
        return functional.rms_norm(residual, weight.shape, weight, eps)

    def head_squares(self, x: Tensor, head_dim: int) -> Tensor:
        return torch.unflatten(x, 1, (-1, head_dim)).square().sum(dim=2)

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return x * gates.sigmoid()

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return cap * torch.tanh(logits / cap)

    def glu(self, x: Tensor, unit: Glu) -> Tensor:
        gate, value = x.chunk(2, dim=-1)
        gate, value = gate.clamp(max=unit.limit), value.clamp(-unit.limit, unit.limit)
        opening = torch.sigmoid(gate * (unit.slope + unit.cubic * gate * gate))
        return gate * opening * (value + unit.offset)

    def relu_squared(self, x: Tensor) -> Tensor:
        return x.relu().square()

    def gelu(self, x: Tensor, exact: bool = False) -> Tensor:
        return functional.gelu(x, approximate="none" if exact else "tanh")

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        return x[indices]


def matrices_of(packed: PackedWeight | PackedStack, index: Tensor | int | None = None) -> Tensor:
    """In a float dtype: all of it, those rows of a weight, or that matrix of a stack."""
    part = slice(None) if index is None else index
    if (codes := packed.quantised) is None:
        return packed.data[part]
    matrix, rows = (part, slice(None)) if isinstance(packed, PackedStack) else (0, part)
    sources = None if codes.sources is None else codes.sources[matrix].cpu().numpy()
    stored = Quantised(codes.encoding, packed.data[part], codes.scales, codes.offsets, codes.zero)
    own = stored.with_factors(lambda f: Factor(f.values[matrix][rows], f.size), sources=sources)
    weights: Tensor = own.dequantise()
    return weights
