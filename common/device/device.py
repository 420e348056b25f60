"""Where a rank's tensors live, and how bytes get there and back without stalling a step."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Span
from splitserve.common.config.settings import EngineSettings
from splitserve.common.device.cuda_driver import ipc_handle, ipc_mapping
from splitserve.kernels.host_memory import drop_pages, map_bytes


class Device:
    """The CPU, where everything is over when its call returns."""

    where = torch.device("cpu")
    is_gpu = False

    def activate(self) -> None:
        """Every thread that computes must call this first."""

    def allocate(self, size: int) -> Tensor:
        return map_bytes(size)

    def allocate_on_host(self, size: int) -> Tensor:
        return map_bytes(size)

    def give_back(self, memory: Tensor) -> None:
        """Frees what `allocate` gave. Its views are of no use until `take_back`."""
        drop_pages(memory)

    def take_back(self, memory: Tensor) -> None:
        """The contents are lost, and on a GPU the address changes."""

    def share(self, memory: Tensor) -> bytes:
        """A handle for `mapped` in another process. Empty if there is none."""
        return b""

    def mapped(self, handle: bytes) -> AbstractContextManager[None]:
        """Another process's memory, which it cannot free until the block ends."""
        return nullcontext()

    def upload(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values)

    def download(self, tensor: Tensor) -> Tensor:
        """A copy on the host, which may be read once a later `fence` has been passed."""
        return tensor.clone()

    def fence(self) -> Callable[[], None]:
        """A way to wait, on any thread, for all the work that has been issued so far."""
        return lambda: None

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For work that neither waits for a step nor delays one. It is over when the block is."""
        yield


class Gpu(Device):
    is_gpu = True

    def __init__(self, index: int) -> None:
        self.where = torch.device("cuda", index)

    def activate(self) -> None:
        torch.cuda.set_device(self.where)

    def allocate(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.uint8, device=self.where)

    def allocate_on_host(self, size: int) -> Tensor:
        # Torch's own pinned allocator would round the size up to a power of two.
        memory = map_bytes(size)
        runtime: Any = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), size, 0))
        return memory

    def give_back(self, memory: Tensor) -> None:
        torch.cuda.synchronize(self.where)
        memory.untyped_storage().resize_(0)
        torch.cuda.empty_cache()

    def take_back(self, memory: Tensor) -> None:
        memory.untyped_storage().resize_(memory.nbytes)
        memory.zero_()

    def share(self, memory: Tensor) -> bytes:
        return ipc_handle(self.where.index, memory.data_ptr())

    def mapped(self, handle: bytes) -> AbstractContextManager[None]:
        return ipc_mapping(self.where.index, handle)

    def upload(self, values: NDArray[Any]) -> Tensor:
        # Torch reuses pinned memory only once the copy from it has finished.
        return torch.from_numpy(values).pin_memory().to(self.where, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        return tensor.to("cpu", non_blocking=True)

    def fence(self) -> Callable[[], None]:
        event = torch.cuda.Event()  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self.where))
        return event.synchronize

    @contextmanager
    def aside(self) -> Iterator[None]:
        stream = self._side_stream  # two threads that are the first to ask may each make one
        with torch.cuda.device(self.where), torch.cuda.stream(stream):
            try:
                yield
            finally:
                stream.synchronize()

    @cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.where, priority=-1)  # type: ignore[no-untyped-call]


def _driver_works() -> bool:
    """GPUs are counted through NVML, which works with a driver of any age."""
    return torch.cuda.is_available()


def choose_device(settings: EngineSettings, rank: int, neighbours: Span) -> Device:
    """The ranks of one node take a GPU each, from `--first-gpu` on."""
    count = 0 if settings.wants_cpu else torch.cuda.device_count()
    if settings.device != "cuda" and not count:
        return Device()
    if not count:
        cause = "sees 0" if torch.version.cuda else "was built without CUDA"
        raise StartupError(
            f"--device cuda needs a GPU, and torch {torch.__version__} {cause}. Check the driver "
            "and CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    if not _driver_works():
        raise StartupError(
            f"the driver lists {count} GPUs, and cannot run CUDA {torch.version.cuda}, which torch "
            "was built for. Upgrade it, install a torch to match, or use --device cpu."
        )
    if len(neighbours) > count:
        raise StartupError(
            f"{len(neighbours)} ranks on this node need a GPU each, and there are {count}. "
            "Lower --tp, --pp or --dp, add nodes with --nnodes, or use --device cpu."
        )
    if settings.first_gpu >= count:
        raise StartupError(
            f"--first-gpu {settings.first_gpu} is none of the {count}. Use {count - 1} or less."
        )
    return Gpu((settings.first_gpu + rank - neighbours.start) % count)
