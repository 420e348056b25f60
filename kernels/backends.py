"""Chooses the kernel back end."""

import logging
from typing import Literal

import torch

from splitserve.kernels.library import Library, library_path
from splitserve.kernels.native import NativeOps
from splitserve.kernels.ops import Ops
from splitserve.kernels.reference import TorchOps

logger = logging.getLogger(__name__)


class KernelsMissingError(Exception):
    pass


def load_ops(kernels: Literal["auto", "native", "torch"], threads: int) -> Ops:
    if kernels != "torch":
        if path := library_path():
            # Torch's own threads would spin on the cores that the C kernels need.
            torch.set_num_threads(1)
            return NativeOps(Library(path, threads))
        missing = "the C kernels were not built. Install gcc or clang, then reinstall splitserve."
        if kernels == "native":
            raise KernelsMissingError(missing)
        logger.warning("Using torch kernels, which are slower and not batch-invariant: %s", missing)
    torch.set_num_threads(threads)
    return TorchOps()
