"""Explains why Triton could not build a kernel."""

import subprocess

from triton.errors import TritonError
from triton.runtime.errors import OutOfResources

from splitserve.kernels.ops import UnsupportedError

_WAY_OUT = "use --kernels torch, which compiles nothing and is slow"
_DEVICE_FAULTS = "illegal", "launch failure", "misaligned", "device-side assert", "out of memory"


def summary_of(error: BaseException) -> str:
    """One line. Triton wraps an error in one with the source of each function that it was in."""
    while isinstance(error, TritonError) and error.__cause__:
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error)
    first_line = text.strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first_line[:200]}"


def explain(error: Exception, kernel: str, capability: int) -> UnsupportedError | None:
    """None for an error that does not come from building: a fault of the device, or our own."""
    text = str(error)
    if "Failed to find C" in text:
        problem, fix = "finds no C compiler", "Install gcc, set CC to a compiler"
    elif isinstance(error, subprocess.CalledProcessError):
        problem = f"cannot build its launcher: {error.cmd[0]} exited with {error.returncode}"
        fix = "Install Python's headers (python3-dev) and the C library's"
    elif isinstance(error, OSError):
        problem = f"cannot run its compiler or write its cache ({summary_of(error)})"
        fix = "Set CC to a compiler and TRITON_CACHE_DIR to a writable folder"
    elif "libcuda" in text:
        problem, fix = "finds no libcuda.so.1", "Set TRITON_LIBCUDA_PATH to the driver's folder"
    elif isinstance(error, OutOfResources):
        problem = f"cannot fit the kernel {kernel} on sm_{capability} ({summary_of(error)})"
        fix = "Try another --dtype or --kv-dtype"
    elif isinstance(error, TritonError | RuntimeError) and not any(
        fault in text for fault in _DEVICE_FAULTS if "[CUDA]" in text
    ):
        problem = f"cannot compile the kernel {kernel} for sm_{capability} ({summary_of(error)})"
        fix = "Install the Triton release that this torch asks for"
    else:
        return None
    return UnsupportedError(f"Triton {problem}. {fix}, or {_WAY_OUT}.")
