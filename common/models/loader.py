"""Turns one rank's part of a checkpoint's tensors into what the ops take."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from splitserve.common.base.spans import Cut, Span, whole
from splitserve.common.checkpoint.weights import Weights
from splitserve.common.models.adapters import Adapters
from splitserve.common.parallel.collectives import Collectives
from splitserve.common.spec.model import QueryScaling
from splitserve.common.spec.rope import Rope, rotation_table
from splitserve.common.spec.topology import Partition
from splitserve.common.spec.vision import VisionSpec
from splitserve.kernels.ops import Ops, Plans, planned

Rows = int | Cut | list[Cut]  # a list is several parts of one axis, to be put end to end


def bands(*parts: Cut) -> list[Cut]:
    """Where each part lies in a tensor that has the parts' whole axes end to end."""
    *starts, total = itertools.accumulate((part.of for part in parts), initial=0)
    return [
        Cut(Span(start + part.span.start, start + part.span.stop), total)
        for start, part in zip(starts, parts, strict=True)
    ]


def each_band(rows: Mapping[str, Rows]) -> list[tuple[str, Cut]]:
    return [
        (module, whole(band))
        for module, cuts in rows.items()
        for band in (cuts if isinstance(cuts, list) else [cuts])
    ]


@dataclass(frozen=True, slots=True)
class Loader:
    weights: Weights
    ops: Ops
    dtype: torch.dtype  # of a matrix that is not quantised
    partition: Partition
    collectives: Collectives
    adapters: Adapters
    context: int  # the most positions of a sequence
    quantize: str = "none"  # what becomes of a matrix that the checkpoint has in floats
    routes: list[Tensor] | None = None  # if wanted: where layers leave their experts during a pass
    vision: VisionSpec | None = None
    sensitive: tuple[str, ...] = ()  # modules whose errors cost most, so `quantize` spares them
    norm_offset: float = 0.0
    prefix: str = ""
    _tables: Plans = field(default_factory=dict)  # by position, shared by layers that are alike
    _room: dict[object, Tensor] = field(default_factory=dict)

    def under(self, name: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def without_adapters(self) -> "Loader":
        return replace(self, adapters=Adapters(self.ops))

    def sparing(self, *modules: str) -> "Loader":
        return replace(self, sensitive=modules)

    def has(self, name: str) -> bool:
        return self.prefix + name in self.weights

    def leave(self, module: str) -> None:
        """Declares that this rank is right not to read the module's weights."""
        self.weights.leave(self.prefix + module)

    def transpose(self, outputs: Mapping[str, int]) -> None:
        """Declares that those modules may all be stacks of [inputs, outputs] matrices."""
        self.weights.transpose({self.prefix + module: count for module, count in outputs.items()})

    def read(
        self,
        rows: Mapping[str, Rows],
        kind: str,
        *columns: int | Cut,
        layer: Cut | None = None,
        briefly: bool = False,
    ) -> Tensor:
        """Those rows of each module's tensor of one `kind`, end to end.

        With `layer`, each tensor is a stack, and that is the one layer of it to read. What is read
        `briefly` lasts until the next such read, as faulting new memory in is slower than a copy.
        """
        leading = [] if layer is None else [layer]
        parts = [
            self.weights.read(f"{self.prefix}{module}.{kind}", *leading, band, *columns)
            for module, band in each_band(rows)
        ]
        parts = parts if layer is None else [part[0] for part in parts]
        if len(parts) == 1:
            return parts[0]
        if not briefly or any(part.dtype != parts[0].dtype for part in parts):
            return torch.cat(parts)
        room = self._room.setdefault((parts[0].dtype, parts[0].device), parts[0].new_empty(0))
        return torch.cat(parts, out=room.resize_(0))

    def vector(self, name: str, width: int | Cut) -> Tensor:
        return self.place(self.weights.read(self.prefix + name, width))

    def place(self, small: Tensor) -> Tensor:
        """As the ops take any weight but a matrix."""
        return small.to(self.ops.device, torch.float32, copy=True).contiguous()

    def rotations(self, rope: Rope, head_dim: int) -> Tensor:
        """[context, the elements of a head that turn]"""

        def make() -> Tensor:
            return self.place(torch.from_numpy(rotation_table(rope, head_dim, self.context)))

        return planned(self._tables, (rope, head_dim), make)

    def scales(self, scaling: QueryScaling) -> Tensor:
        """[context]"""

        def make() -> Tensor:
            periods = (torch.arange(self.context) + scaling.offset) // scaling.period
            return self.place(1 + scaling.beta * periods.log1p())

        return planned(self._tables, scaling, make)

    def norm(self, name: str, width: int | Cut) -> Tensor:
        return self.vector(f"{name}.weight", width) + self.norm_offset
