"""Launches kernels on a device, and records them in CUDA graphs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakSet

import torch
import triton
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from splitserve.kernels.ops import Replay
from splitserve.kernels.triton_ops.failures import explain
from splitserve.kernels.triton_ops.interpreter import interpret
from splitserve.kernels.triton_ops.tuning import GpuSpec, gpu_of


@dataclass(frozen=True, slots=True)
class Launch:
    kernel: triton.JITFunction
    grid: tuple[int, ...]
    arguments: tuple[object, ...]
    options: dict[str, int]

    def start(self, capability: int) -> None:
        """On the current device. A kernel's first launch compiles it."""
        try:
            self.kernel[self.grid](*self.arguments, **self.options)
        except Exception as error:
            if explained := explain(error, self.kernel.__name__, capability):
                raise explained from error
            raise


class Launcher:
    def __init__(
        self,
        device: torch.device,
        activation_dtype: torch.dtype = torch.float32,
        deterministic: bool = False,
        gpu: GpuSpec | None = None,
    ) -> None:
        """`gpu` overrides the card that tiles are chosen for."""
        self.device = device
        self.activation_dtype = activation_dtype
        self.is_invariant = deterministic
        self._gpu = gpu or gpu_of(device)
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()  # their pool lasts while one does
        machine = f"sm{self._gpu.capability}" if device.type == "cuda" else "interpreter"
        self.name = f"triton-{machine}" + "-deterministic" * deterministic

    def empty(self, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._workspace(rows, width, dtype=dtype or self.activation_dtype)

    def call_out(self, function: Callable[..., object], *tensors: Tensor) -> None:
        function(*tensors)

    def capture(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        if self.device.type != "cuda" or isinstance(self.empty(0, 0), FakeTensor):
            return compute
        with torch.cuda.device(self.device):
            stream, graph = self._capture_stream, torch.cuda.CUDAGraph()
            # Compilation, cuBLAS's workspace and NCCL's connections cannot be recorded.
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                compute()
            torch.cuda.current_stream().wait_stream(stream)
            pool = next((other.pool() for other in self._graphs), None)
            # Transfers and NCCL's watchdog go on calling CUDA from other threads.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                result = compute()
        self._graphs.add(graph)
        return Replay([graph.replay], result, compute)

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]

    def _workspace(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def _launch(
        self,
        kernel: triton.JITFunction,
        grid: tuple[int, ...],
        *arguments: object,
        warps: int = 4,
        stages: int = 1,
        registers: int | None = None,
        **named: object,
    ) -> None:
        arguments += tuple(named[name] for name in kernel.arg_names[len(arguments) :])
        # Were the compiler free to fuse a multiply and an add, it might do so in one variant of a
        # kernel and not in another. Kernels ask for a fused one where it counts.
        options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False}
        options |= {"maxnreg": registers} if registers else {}
        if all(grid):
            self._run(Launch(kernel, grid, arguments, options))

    def _run(self, launch: Launch) -> None:
        tensors = list(tensors_in(launch.arguments))
        for tensor in tensors:
            if tensor.device.type != self.device.type:
                raise ValueError(
                    f"{launch.kernel.__name__} runs on {self.device}, and was given a "
                    f"{list(tensor.shape)} tensor on {tensor.device}"
                )
        if isinstance(tensors[0], FakeTensor):
            return
        if self.device.type == "cpu":
            interpret(launch.kernel, launch.grid, *launch.arguments)
            return
        with torch.cuda.device(self.device):  # a new thread starts on device 0
            launch.start(self._gpu.capability)


def tensors_in(arguments: tuple[object, ...]) -> Iterator[Tensor]:
    for argument in arguments:
        if isinstance(argument, Tensor):
            yield argument
        elif isinstance(argument, tuple):
            yield from tensors_in(argument)
