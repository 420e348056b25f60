"""The few calls of the CUDA driver that torch does not offer, or that must not load torch."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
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


def ipc_handle(gpu: int, address: int) -> bytes:
    """Names the allocation to other processes. Empty if it cannot be shared."""
    handle = _IpcHandle()
    with _current(gpu) as driver:
        failed = driver.cuIpcGetMemHandle(ctypes.byref(handle), ctypes.c_uint64(address))
    return b"" if failed else bytes(handle)


@contextmanager
def ipc_mapping(gpu: int, handle: bytes) -> Iterator[None]:
    """Holds a reference to another process's allocation, if this GPU has a path to it."""
    address, failed = ctypes.c_uint64(), len(handle) != ctypes.sizeof(_IpcHandle)
    with _current(gpu) as driver:
        failed = failed or driver.cuIpcOpenMemHandle_v2(
            ctypes.byref(address), _IpcHandle.from_buffer_copy(handle), _LAZY_ENABLE_PEER_ACCESS
        )
    try:
        yield
    finally:
        if not failed:
            with _current(gpu) as driver:
                driver.cuIpcCloseMemHandle(address)


@contextmanager
def _current(gpu: int) -> Iterator[ctypes.CDLL]:
    """Puts the context that torch and UCX use on this thread."""
    driver, device, context = _driver(), ctypes.c_int(), ctypes.c_void_p()
    driver.cuDeviceGet(ctypes.byref(device), gpu)
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    driver.cuCtxPushCurrent_v2(context)
    try:
        yield driver
    finally:
        driver.cuCtxPopCurrent_v2(ctypes.byref(context))
        driver.cuDevicePrimaryCtxRelease_v2(device)
