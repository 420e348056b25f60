"""Our calls of the driver, against a library that is compiled from the driver's own header."""

import ctypes
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

from splitserve.common.device import cuda_driver
from tests.support.programs import require_program

ADDRESS = 0x7F12_3456_0000
# A handle holds the address, at its end. The header gives each function its versioned name.
SOURCE = """
#include <string.h>
#include "cuda.h"
int references, retained;
static __thread CUcontext current;
#define CONTEXT(device) ((CUcontext)(0x7e0000000000 + (device)))
#define NEEDS_GPU_1 if (current != CONTEXT(1)) return CUDA_ERROR_INVALID_CONTEXT
CUresult cuInit(unsigned flags) { return flags; }
CUresult cuDeviceGetCount(int *count) { *count = 2; return 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; return 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = CONTEXT(device); retained++; return 0;
}
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { retained--; return 0; }
CUresult cuCtxPushCurrent(CUcontext context) { current = context; return 0; }
CUresult cuCtxPopCurrent(CUcontext *context) { current = 0; return 0; }
CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    NEEDS_GPU_1; memcpy(handle->reserved + 56, &address, 8); return 0;
}
CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
    NEEDS_GPU_1; memcpy(address, handle.reserved + 56, 8);
    if (*address != ADDRESS || flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return 1;
    references++; return 0;
}
CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    NEEDS_GPU_1; references -= address == ADDRESS ? 1 : 100; return 0;
}
"""


@pytest.fixture
def driver(tmp_path, monkeypatch):
    headers = Path(find_spec("triton").origin).parent / "backends/nvidia/include"
    options = ["-shared", "-fPIC", f"-I{headers}", f"-DADDRESS={ADDRESS}", "-x", "c", "-"]
    path = tmp_path / "driver.so"
    subprocess.run([require_program("cc"), *options, "-o", path], input=SOURCE.encode(), check=True)
    library = ctypes.CDLL(str(path))
    monkeypatch.setattr(cuda_driver, "_driver", lambda: library)
    return lambda name: ctypes.c_int.in_dll(library, name).value


def test_a_mapping_holds_one_reference_on_any_thread_and_one_that_fails_holds_none(driver):
    assert cuda_driver.count_gpus() == 2
    assert cuda_driver.ipc_handle(0, ADDRESS) == b""
    mapping = cuda_driver.ipc_mapping(1, handle := cuda_driver.ipc_handle(1, ADDRESS))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(mapping.__enter__).result()
    for bad in (bytes(64), handle[1:], handle + b"x"):
        with cuda_driver.ipc_mapping(1, bad):
            assert driver("references") == 1
    mapping.__exit__(None, None, None)
    assert (driver("references"), driver("retained")) == (0, 0)
