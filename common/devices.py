"""Where a rank's tensors live, and how bytes get there and back without stalling a step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.common.errors import StartupError
from splitserve.common.settings import EngineSettings
from splitserve.common.spans import Span
from splitserve.kernels.host_memory import map_bytes


class Device:
    """The CPU, where everything is over when its call returns."""

    where = torch.device("cpu")
    is_gpu = False

    def activate(self) -> None:
        """Every thread that computes must call this first."""

    def allocate(self, size: int) -> Tensor:
        return map_bytes(size)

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
        stream = torch.cuda.Stream(self.where, priority=-1)  # type: ignore[no-untyped-call]
        with torch.cuda.device(self.where), torch.cuda.stream(stream):
            try:
                yield
            finally:
                stream.synchronize()


def choose_device(settings: EngineSettings, rank: int, neighbours: Span) -> Device:
    """The ranks of one node take a GPU each, from `--first-gpu` on."""
    wants_cpu = settings.device == "cpu" or (settings.device, settings.kernels) == (
        "auto",
        "native",
    )
    count = 0 if wants_cpu else torch.cuda.device_count()
    if settings.device != "cuda" and not count:
        return Device()
    if not count:
        cause = "sees 0" if torch.version.cuda else "was built without CUDA"
        raise StartupError(
            f"--device cuda needs a GPU, and torch {torch.__version__} {cause}. Check the driver "
            "and CUDA_VISIBLE_DEVICES, or use --device cpu."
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
