"""Times each op beside torch's best, and against the device's memory bandwidth.

It needs only torch, and Triton on a GPU: `python -m splitserve.bench.kernels`.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch

from splitserve.bench.kernels_cases import Case, Operands, Sizes, all_cases
from splitserve.figures import spread, table
from splitserve.kernels.backends import load_ops
from splitserve.kernels.ops import Ops, UnsupportedError

_GPU_SIZES = Sizes(streams=64, context=4096, prompt=4096, experts=128)
_CPU_SIZES = Sizes(streams=8, context=1024, prompt=256, experts=16)
_QUICK_SIZES = Sizes(streams=2, context=64, prompt=32, experts=8, narrowing=16)
_HEADER = ["Op", "Shape", "µs", "Torch", "Torch µs", "Speed-up", "Of bandwidth", "H100 target"]


class Stopwatch:
    def __init__(self, ops: Ops, quick: bool) -> None:
        self._ops, self._repeats = ops, 3 if quick else 15
        self._on_gpu = ops.device.type == "cuda"
        floats = (8 if quick and not self._on_gpu else 512) << 18
        self._ballast = torch.rand(floats, device=ops.device)  # larger than any cache

    def bandwidth(self) -> float:
        """In bytes a second: the better of a read and a copy."""
        ballast, copy = self._ballast, torch.zeros_like(self._ballast)
        reading, copying = self.peer(ballast.sum), self.peer(lambda: copy.copy_(ballast))
        return ballast.nbytes / min(statistics.median(reading), statistics.median(copying) / 2)

    def op(self, compute: Callable[[], torch.Tensor]) -> list[float]:
        return self._seconds(self._ops.capture(compute))

    def peer(self, compute: Callable[[], torch.Tensor]) -> list[float]:
        return self._seconds(self._ops.capture(compute) if self._on_gpu else compute)

    def _seconds(self, run: Callable[[], torch.Tensor]) -> list[float]:
        run()
        return [self._once(run) for _ in range(self._repeats)]

    def _once(self, run: Callable[[], torch.Tensor]) -> float:
        self._ballast.sum()  # evicts the operands, and keeps a GPU busy while the op is launched
        if not self._on_gpu:
            began = time.perf_counter()
            run()
            return time.perf_counter() - began
        start, stop = (torch.Event(self._ops.device, enable_timing=True) for _ in range(2))
        start.record()
        run()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / 1e3


def main(device: str = "auto", quick: bool = False) -> float:
    """Returns the bandwidth that it measured."""
    on_gpu = torch.cuda.is_available() if device == "auto" else device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("error: --device cuda needs a GPU, and torch sees none. Use --device cpu.")
    place = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    # On a busy machine torch's threads wait for each other, and the ratios would measure that.
    try:
        ops = load_ops("auto", 1, place, dtype=torch.bfloat16)
    except UnsupportedError as error:
        sys.exit(f"error: {error}")
    stopwatch = Stopwatch(ops, quick)
    bandwidth = stopwatch.bandwidth()
    machine = torch.cuda.get_device_name(place) if on_gpu else "One CPU thread"
    print(f"{machine}; {ops.name} kernels; {ops.activation_dtype}; {bandwidth / 1e9:.1f} GB/s\n")
    sizes = _QUICK_SIZES if quick else _GPU_SIZES if on_gpu else _CPU_SIZES
    cases = all_cases(Operands(ops, sizes))
    print(table(_HEADER, (_measure(case, stopwatch, bandwidth) for case in cases)))
    for choice in getattr(ops, "choices", {}).values():  # only the Triton kernels hold trials
        print(f"\n{choice.report}")
    return bandwidth


def bytes_per_weight(ops: Ops) -> float:
    """In which these kernels keep a bfloat16 value of a matrix."""
    matrix = torch.randn(256, 256, dtype=torch.bfloat16)
    return ops.pack(matrix).data.nbytes / matrix.numel()


def _measure(case: Case, stopwatch: Stopwatch, bandwidth: float) -> list[str]:
    ours = stopwatch.op(case.compute)
    comparison = ["", "", ""]
    if case.peer:
        theirs = statistics.median(stopwatch.peer(case.peer))
        ratio = theirs / statistics.median(ours)
        comparison = [case.peer_name, f"{theirs * 1e6:.0f}", f"{ratio:.2f}x"]
    share = f"{case.bytes / statistics.median(ours) / bandwidth:.0%}" if case.bytes else ""
    microseconds = spread([seconds * 1e6 for seconds in ours], ".0f")
    return [case.op, case.shape, microseconds, *comparison, share, case.target]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--quick", action="store_true", help="tiny shapes, to see that it runs")
    main(**vars(parser.parse_args()))
