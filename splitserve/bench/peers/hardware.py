"""What this machine can do at best, and so the least time that a workload could take."""

import statistics
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from splitserve.bench.kernels import bytes_per_weight
from splitserve.common.base.resources import available_cores
from splitserve.common.checkpoint.files import Checkpoint, total_bytes
from splitserve.common.config.settings import ModelSettings
from splitserve.common.spec.registry import read_spec
from splitserve.kernels.backends import load_ops
from splitserve.kernels.host_memory import map_bytes

_UNCACHED_BYTES = 768 << 20
_SIDE = 1024
_REPEATS = 9


@dataclass(frozen=True, slots=True)
class Model:
    """As if it were dense, in two bytes a value."""

    vocab_size: int
    weight_bytes: int
    flops_per_token: int  # in the layers' matrices

    @classmethod
    def read(cls, settings: ModelSettings) -> "Model":
        checkpoint = Checkpoint.locate(settings.model, settings.revision)
        spec = read_spec(checkpoint.read_json("config.json"))
        size = total_bytes(checkpoint.weight_files())
        table = 2 * spec.vocab_size * spec.hidden_size
        size -= 0 if spec.tied_embeddings else table  # an embedding is not read whole
        return cls(spec.vocab_size, size, size - table)


@dataclass(frozen=True, slots=True)
class Hardware:
    bytes_per_second: float
    flops: float
    bytes_per_weight: float  # of bfloat16, as our kernels keep them here

    @classmethod
    def measure(cls) -> "Hardware":
        """On all cores, with the faster of torch's kernels and ours, on random values."""
        ops = load_ops("auto", cores := available_cores(), torch.device("cpu"))
        torch.set_num_threads(cores)

        def product(x: torch.Tensor, weight: torch.Tensor) -> Callable[[], object]:
            stack = ops.empty_stack(1, len(weight), _SIDE, weight.dtype)  # which is not squeezed
            ops.pack_into(stack, 0, weight)
            return ops.capture(partial(ops.linear, x, stack.only(None)))

        memory = map_bytes(_UNCACHED_BYTES).view(torch.float32).view(-1, _SIDE).uniform_()
        square = memory[:_SIDE]
        reading = _least_seconds(memory.sum, product(memory[:1], memory))
        theirs = (partial(torch.mm, side, side) for side in (square, square.bfloat16()))
        multiplying = _least_seconds(product(square, square.bfloat16()), *theirs)
        return cls(_UNCACHED_BYTES / reading, 2 * _SIDE**3 / multiplying, bytes_per_weight(ops))

    def least_seconds(
        self, model: Model, streams: int, prompt: int, output: int, *, int8: bool = False
    ) -> float:
        """Each pass reads the weights once and does the matrices' arithmetic, and nothing else."""
        stored = model.weight_bytes / 2 * (1 if int8 else self.bytes_per_weight)
        reading = stored / self.bytes_per_second
        prefill = streams * prompt * model.flops_per_token / self.flops
        step = streams * model.weight_bytes / self.flops
        return max(reading, prefill) + (output - 1) * max(reading, step)


def _least_seconds(*works: Callable[[], object]) -> float:
    return min(statistics.median(timeit.repeat(work, number=1, repeat=_REPEATS)) for work in works)
