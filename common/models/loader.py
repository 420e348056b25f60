"""Turns one rank's part of a checkpoint's tensors into what the ops take."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from splitserve.common.checkpoint.weights import Weights
from splitserve.common.parallel.collectives import Collectives
from splitserve.common.parallel.topology import Partition
from splitserve.common.spans import Cut
from splitserve.kernels.ops import Ops, PackedWeight


@dataclass(frozen=True, slots=True)
class Loader:
    weights: Weights
    ops: Ops
    dtype: torch.dtype
    partition: Partition
    collectives: Collectives
    prefix: str = ""

    def under(self, name: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def norm(self, name: str, width: int) -> Tensor:
        return self.weights.read(f"{self.prefix}{name}.weight", width).to(torch.float32, copy=True)

    def matrix(
        self, outputs: dict[str, int | Cut], inputs: int | Cut, bias: bool = False
    ) -> PackedWeight:
        """The named matrices, stacked so that one product computes them all.

        With its inputs cut, a product is a partial sum, and only column 0 adds the bias.
        """

        def stack(kind: str, *width: int | Cut) -> Tensor:
            parts = [
                self.weights.read(f"{self.prefix}{name}.{kind}", height, *width)
                for name, height in outputs.items()
            ]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        biases = stack("bias") if bias else None
        if isinstance(inputs, Cut) and self.partition.column:
            biases = None
        return self.ops.pack(stack("weight", inputs).to(self.dtype).contiguous(), biases)
