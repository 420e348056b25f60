"""The vision transformer of any `VisionSpec`. One rank holds all of it."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from splitserve.common.models.layers.tower_layer import Grid, TowerLayer, load_norm
from splitserve.common.models.linear import Linear
from splitserve.common.models.loader import Loader
from splitserve.common.parallel.collectives import Collectives
from splitserve.common.parallel.mesh import Mesh
from splitserve.common.spec.model import ModelSpec
from splitserve.common.spec.topology import Partition
from splitserve.common.spec.vision import (
    PROJECTOR,
    TOWER,
    Dense,
    Merge,
    Norm,
    Projector,
    Standardise,
    TowerSpec,
    VisionSpec,
)

Function = Callable[[Tensor], Tensor]

_ALIASES = (
    (r"^(model\.)?(vision_tower|vision_model|visual)\.(vision_model\.)?", f"{TOWER}."),
    (r"^(model\.)?(multi_modal_projector|connector|embed_vision)\.", f"{PROJECTOR}."),
)


class Tower:
    def __init__(self, load: Loader, vision: VisionSpec, model: ModelSpec) -> None:
        """`--quantize` leaves it alone, so that it gives the same features on every worker."""
        ops = self._ops = load.ops
        spec = self._spec = vision.tower
        self.vision = vision
        load.weights.set_format(_ALIASES, model.weight_format)
        alone = replace(load, partition=Partition(), collectives=Collectives(ops, Mesh()))
        load = replace(alone.without_adapters(), quantize="none", norm_offset=0)
        own = load.under(TOWER)
        read = partial(own.read, {spec.patch_module: spec.width})
        kernel = read("weight", *spec.patch_axes or [3 * spec.patch**2]).flatten(1)
        self._patches = ops.pack(kernel, read("bias") if spec.bias else None, load.dtype)
        shape = [2, spec.table_side] if spec.positions == "axes" else [spec.table_side**2]
        self._table = load.place(load.weights.read(own.prefix + spec.table, *shape, spec.width))
        layers = own.under(spec.layers)
        self._layers = [TowerLayer(layers.under(str(n)), spec) for n in range(spec.depth)]
        load.weights.check_all_read(layers.prefix)
        self._projector = _load_projector(load, spec.projector, spec)
        self._taps = {layer: _load_projector(load, steps, spec) for layer, steps in spec.taps}

    def encode(self, tiles: Iterable[NDArray[np.float32]]) -> Generator[None, None, Tensor]:
        """Gives [tokens, planes * the text model's width]. It pauses after each layer."""
        spec, ops, features = self._spec, self._ops, []
        for pixels in tiles:
            grid = Grid.of(ops, spec, len(pixels) // spec.patch, pixels.shape[1] // spec.patch)
            patches = self._cut(torch.from_numpy(pixels), grid).to(ops.device, ops.activation_dtype)
            residual = ops.linear(patches, self._patches, wide=True) + self._positions(grid)
            tapped = []
            for index, layer in enumerate(self._layers):
                layer(residual, grid)
                if index in self._taps:
                    tapped.append(self._taps[index](residual))
                yield
            features.append(torch.cat([self._projector(residual), *tapped], dim=1).float())
        return torch.cat(features)

    def _cut(self, pixels: Tensor, grid: Grid) -> Tensor:
        """A row for each patch, in the order of the embedding's inputs."""
        spec = self._spec
        squares = pixels.view(grid.rows, spec.patch, grid.columns, spec.patch, 3)[grid.y, :, grid.x]
        if not spec.patch_axes:
            return squares.flatten(1)
        channels = squares.permute(0, 3, 1, 2)
        if len(spec.patch_axes) == 4:  # a still image is every frame of a video
            channels = channels[:, :, None].expand(-1, *spec.patch_axes)
        return channels.flatten(1)

    def _positions(self, grid: Grid) -> Tensor:
        spec, y, x = self._spec, grid.y, grid.x
        if spec.positions == "axes":
            return self._table[0, x] + self._table[1, y]
        table = self._table.view(side := spec.table_side, side, -1)
        if spec.positions == "interpolated":
            size, planes = (grid.rows, grid.columns), table.permute(2, 0, 1)[None]
            resized = functional.interpolate(planes, size, mode="bilinear", align_corners=True)
            table = resized[0].permute(1, 2, 0)
        elif spec.positions == "buckets":  # in float32, whose rounding the model was trained with
            edges = torch.arange(1 / side, 1, 1 / side)
            y, x = (
                torch.bucketize(at * (1 / torch.tensor(count)), edges, right=True)
                for at, count in ((y, grid.rows), (x, grid.columns))
            )
        return table[y, x]


def _load_projector(load: Loader, steps: Projector, spec: TowerSpec) -> Function:
    functions: list[Function] = []
    ops, width, patches = load.ops, spec.width, spec.merge**2
    for step in steps:
        match step:
            case Norm():
                functions.append(load_norm(load, step, width, spec.norm_eps))
            case Merge(mean_scale=None):
                width *= patches
                functions.append(partial(Tensor.reshape, shape=(-1, width)))
            case Merge(mean_scale=scale):
                functions.append(partial(_pooled, patches, (scale or 1) / patches))
            case Standardise(mean, factor):
                vectors = load.vector(mean, width), load.vector(factor, width)
                functions.append(partial(_standardised, *vectors))
            case Dense(module, outputs):
                functions.append(partial(Tensor.to, dtype=ops.activation_dtype))
                if step.transposed:
                    matrix = load.weights.read(module, width, outputs).T.contiguous()
                    functions.append(partial(ops.linear, weight=ops.pack(matrix, None, load.dtype)))
                else:
                    functions.append(Linear(load, {module: outputs}, width, step.bias))
                functions += [partial(ops.gelu, exact=True)] * step.gelu
                width = outputs
    return lambda x: reduce(lambda value, function: function(value), functions, x)


def _pooled(patches: int, scale: float, x: Tensor) -> Tensor:
    """One addition after another, so that no machine sums in another order."""
    return reduce(torch.add, x.float().reshape(-1, patches, x.shape[1]).unbind(1)) * scale


def _standardised(mean: Tensor, scale: Tensor, x: Tensor) -> Tensor:
    return (x - mean) * scale
