"""What this machine can do at best, and so the least time that a workload could take."""

import statistics
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from splitserve.bench.model_size import Arithmetic, ModelSize, Step
from splitserve.common.base.resources import available_cores
from splitserve.kernels.backends import load_ops
from splitserve.kernels.host_memory import map_bytes
from splitserve.kernels.ops import PackedStack
from splitserve.kernels.quantised import Quantised
from splitserve.kernels.quantisers import QUANTISERS

_UNCACHED_BYTES = 768 << 20
_SIDE = 1024
_REPEATS = 9


@dataclass(frozen=True, slots=True)
class Hardware:
    bytes_per_second: float
    rates: dict[Arithmetic, float]  # operations a second

    @classmethod
    def measure(cls) -> "Hardware":
        """On all cores, with the faster of torch's kernels and ours, on random values."""
        ops = load_ops("auto", cores := available_cores(), torch.device("cpu"))
        torch.set_num_threads(cores)

        def packed(weight: torch.Tensor) -> PackedStack:
            stack = ops.empty_stack(1, len(weight), _SIDE, weight.dtype)  # which is not squeezed
            ops.pack_into(stack, 0, weight)
            return stack

        def product(x: torch.Tensor, stack: PackedStack) -> Callable[[], object]:
            return ops.capture(partial(ops.linear, x, stack.only(None)))

        square = torch.rand(_SIDE, _SIDE)
        memory = map_bytes(_UNCACHED_BYTES).view(torch.float32).view(-1, _SIDE, _SIDE)
        memory = memory.copy_(square).view(-1, _SIDE)
        # The kernels for codes prefetch in their own way, and may read faster than any other.
        tall = ops.empty_quantised(
            1, _UNCACHED_BYTES // _SIDE, matrix := QUANTISERS["int8"](square)
        )
        tall.data.fill_(1)
        stacks = packed(memory), tall
        reading = _least_seconds(memory.sum, *(product(square[:1], stack) for stack in stacks))

        theirs = (partial(torch.mm, side, side) for side in (square, square.bfloat16()))
        floats = _least_seconds(product(square, packed(square.bfloat16())), *theirs)

        def with_codes(part: Quantised) -> Callable[[], object]:
            stack = ops.empty_quantised(1, _SIDE, part)
            ops.pack_rows(stack, 0, torch.arange(_SIDE), part)
            return product(square, stack)

        levels = matrix.codes.view(torch.int8)
        int8 = _least_seconds(with_codes(matrix), partial(torch._int_mm, levels, levels.T))
        # Without VNNI, narrower codes take fewer instructions.
        int4 = min(int8, _least_seconds(with_codes(QUANTISERS["int4"](square))))
        seconds: dict[Arithmetic, float] = {"floats": floats, "int8": int8, "int4": int4}
        return cls(_UNCACHED_BYTES / reading, {k: 2 * _SIDE**3 / s for k, s in seconds.items()})

    def __str__(self) -> str:
        rates = (f"{rate / 1e9:.0f} GOP/s in {kind}" for kind, rate in self.rates.items())
        return f"{self.bytes_per_second / 1e9:.1f} GB/s and {', '.join(rates)}"

    def least_seconds(self, model: ModelSize, streams: int, prompt: int, output: int) -> float:
        """Each pass reads the weights once and does the matrices' arithmetic. 0 if unknown."""
        if (step := model.step) is None:
            return 0
        prefill = self._pass_seconds(step, step.bytes, streams * prompt * step.layer_values)
        return prefill + self.least_decode_seconds(model, streams, prompt, output)

    def least_decode_seconds(
        self, model: ModelSize, streams: int, prompt: int, output: int
    ) -> float:
        """From the first token on. Each step also reads its streams' KV cache."""
        if (step := model.step) is None:
            return 0
        cached = streams * (prompt + output / 2) * model.token_bytes
        values = streams * (step.layer_values + step.head_values)
        return (output - 1) * self._pass_seconds(step, step.bytes + cached, values)

    def _pass_seconds(self, step: Step, read: float, products: int) -> float:
        return max(read / self.bytes_per_second, 2 * products / self.rates[step.arithmetic])


def _least_seconds(*works: Callable[[], object]) -> float:
    return min(statistics.median(timeit.repeat(work, number=1, repeat=_REPEATS)) for work in works)
