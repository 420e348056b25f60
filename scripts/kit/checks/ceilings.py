"""What the device can do at best, which the targets are shares of."""

import statistics
from dataclasses import dataclass

import torch

from kit.results import report
from splitserve.bench.kernels import Stopwatch
from splitserve.kernels.backends import load_ops

# NVIDIA's dense bfloat16 figure for the SXM boards. Other cards are held to a measured product.
_PEAK_FLOPS = {"NVIDIA H100 80GB HBM3": 989e12, "NVIDIA H200": 989e12}


@dataclass(frozen=True, slots=True)
class Ceilings:
    bandwidth: float  # bytes a second
    flops: float


def measure_ceilings(device: str) -> Ceilings:
    on_gpu, stopwatch = device == "cuda", _stopwatch(device)
    side = 8192 if on_gpu else 256
    matrix = torch.randn(side, side, dtype=torch.bfloat16, device=device)
    bandwidth = stopwatch.bandwidth()
    measured = 2 * side**3 / statistics.median(stopwatch.peer(lambda: matrix @ matrix.T))
    peak = _PEAK_FLOPS.get(torch.cuda.get_device_name(), measured) if on_gpu else measured
    report("memory bandwidth, GB/s", round(bandwidth / 1e9, 1))
    report("a large product, TFLOP/s", round(measured / 1e12, 3))
    report("dense bfloat16 peak, TFLOP/s", round(peak / 1e12, 3))
    return Ceilings(bandwidth, peak)


def copy_seconds(device: str, size: int) -> float:
    """For one copy of that many bytes within the device's memory."""
    source, target = torch.ones(2, size, dtype=torch.uint8, device=device)
    return statistics.median(_stopwatch(device).peer(lambda: target.copy_(source)))


def _stopwatch(device: str) -> Stopwatch:
    where = torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")
    return Stopwatch(load_ops("auto", 1, where, dtype=torch.bfloat16), quick=device == "cpu")
