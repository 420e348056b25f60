"""Records what the host has, and fails at once if no other check could work."""

import os
import platform
import sys
from importlib.metadata import version

import torch

from kit.results import report
from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Span
from splitserve.common.config.settings import EngineSettings
from splitserve.common.device.device import choose_device

_PACKAGES = ["splitserve", "torch", "triton", "transformers", "grpcio", "nixl"]


def main(device: str) -> None:
    report("versions", {"python": platform.python_version()} | {n: version(n) for n in _PACKAGES})
    report("cores", len(os.sched_getaffinity(0)))
    try:
        settings = EngineSettings.model_validate({"model": "", "device": device})
        chosen = choose_device(settings, 0, Span(0, 1))
    except StartupError as error:
        sys.exit(f"error: {error}")
    if chosen.is_gpu:
        free, total = torch.cuda.mem_get_info()
        report("GPUs", f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}")
        report("GiB free", f"{free / 2**30:.1f} of {total / 2**30:.1f}")
        import triton

        # This builds Triton's driver module, which takes a C compiler and Python's headers.
        report("Triton's target", str(triton.runtime.driver.active.get_current_target()))


if __name__ == "__main__":
    main(*sys.argv[1:])
