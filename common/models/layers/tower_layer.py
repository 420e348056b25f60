"""A layer of a vision transformer, in which all of a tile's patches attend to each other."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from splitserve.common.models.linear import Linear
from splitserve.common.models.loader import Loader
from splitserve.common.spec.vision import Norm, TowerSpec
from splitserve.kernels.glu import GEGLU
from splitserve.kernels.ops import AppendOptions, Batch, HeadNorms, Ops, Pages

_BLOCK_SIZE = 64


@dataclass(frozen=True, slots=True)
class Grid:
    """A tile's patches, as one sequence. Those that make up a token are adjacent."""

    rows: int
    columns: int
    y: Tensor  # [patches], on the host
    x: Tensor
    batch: Batch
    pages: Pages  # each layer overwrites them
    rotations: Tensor | None  # for each patch

    @classmethod
    def of(cls, ops: Ops, spec: TowerSpec, rows: int, columns: int) -> Self:
        count, merge = rows * columns, spec.merge
        blocks = torch.arange(count).view(rows // merge, merge, columns // merge, merge)
        y, x = torch.unravel_index(blocks.transpose(1, 2).flatten(), (rows, columns))
        integers = partial(torch.tensor, dtype=torch.int32, device=ops.device)
        numbers = torch.arange(count, dtype=torch.int32, device=ops.device)
        table, unused = numbers[: -(-count // _BLOCK_SIZE)], integers([-1])
        where = numbers, numbers, integers([0, count]), integers([0]), table, unused, unused
        batch = Batch(*where, plans={}, horizons=torch.full_like(numbers, count - 1))
        shape = len(table), spec.kv_heads, 2, _BLOCK_SIZE, spec.head_dim
        pages = Pages(torch.zeros(shape, dtype=ops.activation_dtype, device=ops.device))
        axes = (y, x) if spec.rope == "yx" else (x, y)
        rotations = _rotations(spec, *axes).to(ops.device) if spec.rope else None
        return cls(rows, columns, y, x, batch, pages, rotations)


def _rotations(spec: TowerSpec, *axes: Tensor) -> Tensor:
    pairs = spec.head_dim // 4
    frequencies = np.power(spec.rope_theta, -np.arange(pairs) / pairs).astype(np.float32)
    angles = np.hstack([np.outer(at.float().numpy(), frequencies) for at in axes]).astype(float)
    return torch.from_numpy(np.hstack([np.cos(angles), np.sin(angles)])).float()


class TowerLayer:
    def __init__(self, load: Loader, spec: TowerSpec) -> None:
        names, width = spec.names, spec.width
        self._ops, self._scale = load.ops, spec.scale or spec.head_dim**-0.5
        self._append = AppendOptions(pair_distance=spec.head_dim // 4 * (spec.rope == "xy") or None)

        def norm(name: str) -> Callable[[Tensor], Tensor]:
            return load_norm(load, Norm(name, spec.norm), width, spec.norm_eps)

        heads = [count * spec.head_dim for count in (spec.heads, spec.kv_heads, spec.kv_heads)]
        dense = partial(_load_matrices, load, spec)
        self._norms = [norm(names.attention_norm), norm(names.mlp_norm)]
        self._output_norms = list(map(norm, names.output_norms or ()))
        self._qkv = dense(names.qkv, heads if len(names.qkv) > 1 else [sum(heads)], width)
        self._attention_output = dense([names.attention_output], [width], heads[0])
        self._mlp_input = dense(names.mlp_inputs, [spec.mlp_width] * len(names.mlp_inputs), width)
        self._mlp_output = dense([names.mlp_output], [width], spec.mlp_width)
        is_gated = len(names.mlp_inputs) > 1
        self._activate: Callable[[Tensor], Tensor] = (
            partial(load.ops.glu, unit=GEGLU) if is_gated else load.ops.gelu
        )
        self._head_norms = None
        if names.head_norms:
            query, key = (load.norm(name, spec.head_dim) for name in names.head_norms)
            self._head_norms = HeadNorms(query, key, spec.norm_eps, torch.ones_like(key))

    def __call__(self, residual: Tensor, grid: Grid) -> None:
        """In place."""
        branches: list[Callable[[Tensor], Tensor]] = [partial(self._attend, grid), self._mlp]
        for number, branch in enumerate(branches):
            output = branch(self._norms[number](residual))
            residual += self._output_norms[number](output) if self._output_norms else output

    def _attend(self, grid: Grid, x: Tensor) -> Tensor:
        ops, where = self._ops, (grid.pages, grid.batch)
        queries = ops.rope_append(
            self._qkv(x), *where, grid.rotations, self._head_norms, self._append
        )
        return self._attention_output(ops.attention(queries, *where, self._scale, None))

    def _mlp(self, x: Tensor) -> Tensor:
        return self._mlp_output(self._activate(self._mlp_input(x)))


def load_norm(load: Loader, norm: Norm, width: int, eps: float) -> Callable[[Tensor], Tensor]:
    weight = load.norm(norm.module, width) if norm.module else load.place(torch.ones(width))
    bias = load.vector(f"{norm.module}.bias", width) if norm.kind == "layer" else None
    return partial(load.ops.add_norm, None, weight=weight + norm.offset, eps=eps, bias=bias)


def _load_matrices(
    load: Loader, spec: TowerSpec, names: list[str] | tuple[str, ...], sizes: list[int], inputs: int
) -> Callable[[Tensor], Tensor]:
    """Their products come side by side."""
    outputs = dict(zip(names, sizes, strict=True))
    if not spec.clipped:
        return Linear(load, outputs, inputs, spec.bias)

    def bounds(name: str, side: str) -> list[float]:
        module = load.prefix + name.removesuffix(".linear")
        return [float(load.weights.read(f"{module}.{side}_{end}")) for end in ("min", "max")]

    ops = load.ops
    parts = [
        (bounds(name, "input"), Linear(load, {name: size}, inputs), bounds(name, "output"))
        for name, size in outputs.items()
    ]
    return lambda x: ops.concatenate([f(x.clamp(*into)).clamp(*out) for into, f, out in parts])
