"""The few calls of the CUDA driver that torch does not offer, or that must not load torch."""

import ctypes
from functools import cache

_LIBRARY = "libcuda.so.1"
_LAZY_ENABLE_PEER_ACCESS = 1


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL(_LIBRARY)


def count_gpus() -> int:
    """It honours CUDA_VISIBLE_DEVICES."""
    try:
        driver = _driver()
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def ipc_handle(address: int) -> bytes:
    """Names the allocation to other processes. Empty if it cannot be shared.

    This and the next two need a thread on which the GPU is current.
    """
    handle = _IpcHandle()
    failed = _driver().cuIpcGetMemHandle(ctypes.byref(handle), ctypes.c_uint64(address))
    return b"" if failed else bytes(handle)


def open_ipc_handle(handle: bytes) -> int | None:
    """Its address in this process. None if there is no path to its GPU, or it is gone."""
    if len(handle) != ctypes.sizeof(_IpcHandle):
        return None
    address = ctypes.c_uint64()
    failed = _driver().cuIpcOpenMemHandle_v2(
        ctypes.byref(address), _IpcHandle.from_buffer_copy(handle), _LAZY_ENABLE_PEER_ACCESS
    )
    return None if failed else address.value


def close_ipc_handle(address: int) -> None:
    _driver().cuIpcCloseMemHandle(ctypes.c_uint64(address))
