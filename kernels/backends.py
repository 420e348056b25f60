"""Chooses the kernel back end."""

import importlib.util
import logging
from typing import Literal

import torch

from splitserve.kernels.library import Library, library_path
from splitserve.kernels.native import NativeOps
from splitserve.kernels.ops import CPU, Ops, UnsupportedError
from splitserve.kernels.reference import TorchOps

logger = logging.getLogger(__name__)


def load_ops(
    kernels: Literal["auto", "native", "triton", "torch"],
    threads: int,
    device: torch.device = CPU,
    deterministic: bool = False,
    dtype: torch.dtype = torch.float32,
) -> Ops:
    """`dtype` is the weights'. On a GPU, the Triton kernels' activations follow it.

    On a GPU, "auto" also tries other packages' prefill attention, and "triton" keeps to ours.
    """
    if device.type != "cpu" and kernels == "native":
        raise UnsupportedError("the C kernels run only on a CPU. Use --kernels triton.")
    if kernels == "triton" or (kernels == "auto" and device.type != "cpu"):
        return _load_triton(threads, device, deterministic, dtype, libraries=kernels == "auto")
    if kernels != "torch":
        if path := library_path():
            # Torch's own threads would spin on the cores that the C kernels need.
            torch.set_num_threads(1)
            return NativeOps(Library(path, threads))
        missing = "the C kernels were not built. Install gcc or clang, then reinstall splitserve."
        if kernels == "native":
            raise UnsupportedError(missing)
        logger.warning("Using torch kernels, which are slower and not batch-invariant: %s", missing)
    torch.set_num_threads(threads)
    return TorchOps(device)


def _load_triton(
    threads: int, device: torch.device, deterministic: bool, dtype: torch.dtype, libraries: bool
) -> Ops:
    if importlib.util.find_spec("triton") is None:
        raise UnsupportedError(
            "Triton is not installed. Run `pip install triton`, or use --kernels torch."
        )
    from splitserve.kernels.triton_ops import TritonOps
    from splitserve.kernels.triton_ops.libraries import installed_libraries

    torch.set_num_threads(threads)
    ops = TritonOps(device, torch.float32 if device.type == "cpu" else dtype, deterministic)
    if libraries:
        ops.libraries = installed_libraries()
    if device.type == "cuda" and torch.cuda.is_available():
        # Now, so that a missing compiler does not show only after the weights have loaded.
        ops.relu_squared(ops.empty(1, 16))
    return ops
