"""Host memory for weights, pages and the activations of captured programs."""

import contextlib
import ctypes
import math
import mmap
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_CACHE_LINE = 64
_SLAB_BYTES = 256 << 20


def map_bytes(size: int) -> Tensor:
    """Zeroed memory that costs nothing until it is touched, on huge pages where the OS has them."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def drop_pages(memory: Tensor) -> None:
    """Gives the pages of a `map_bytes` back to the OS. Its addresses stay valid."""
    start, size = ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(memory.nbytes)
    if ctypes.CDLL(None, use_errno=True).madvise(start, size, mmap.MADV_DONTNEED):
        raise OSError(ctypes.get_errno(), "madvise failed")


def alias(tensor: Tensor) -> Tensor:
    """The same memory, shape and strides, without keeping `tensor` alive."""
    if not tensor.numel():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    memory = (ctypes.c_char * ((last + 1) * tensor.itemsize)).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())


class Slabs:
    """Carves long-lived tensors from large mappings, so that small ones get huge pages too."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)
        self._lock = threading.Lock()  # new weights load while adapters are installed

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        with self._lock:
            if size > len(self._rest):
                self._rest = map_bytes(max(size, _SLAB_BYTES))
            carved, self._rest = self._rest[:size], self._rest[size + -size % _CACHE_LINE :]
        return carved.view(dtype).view(shape)


class ActivationPool:
    """Buffers that all captured programs share, since only one of them runs at a time."""

    def __init__(self) -> None:
        self._slabs = Slabs()
        self._buffers: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)

    def allocator(self) -> Callable[[int, int], Tensor]:
        """Allocates one program's activations. A buffer is reused once its tensor is dropped."""
        free = defaultdict(list, {size: list(same) for size, same in self._buffers.items()})

        def allocate(rows: int, width: int) -> Tensor:
            size = 1 << (rows * width - 1).bit_length()
            if free[size]:
                buffer = free[size].pop()
            else:
                buffer = self._slabs.zeros((size,), torch.float32).numpy()
                self._buffers[size].append(buffer)
            # The array outlives the tensor and all its views, and nothing else.
            array = buffer[: rows * width]
            weakref.finalize(array, free[size].append, buffer)
            return torch.from_numpy(array).as_strided((rows, width), (width, 1))

        return allocate
