"""How much of a GPU is left for the cache."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from splitserve.common.base.errors import StartupError
from splitserve.common.base.resources import GIB

SHARING_HINT = "If the workers of `up` share the GPU, --prefill 0 loads the model once."
_MARGIN_BYTES = 512 << 20  # for what CUDA, NCCL and UCX allocate behind torch's back
# How CUDA, Triton and NCCL say it, and cuBLAS. Only torch's allocator has a type for it.
_EXHAUSTION = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


def total_and_spare(gpu: torch.device, utilization: float) -> tuple[int, int]:
    """The GPU's bytes, and those of this rank's share that it has not used yet."""
    release_unused()
    free, total = torch.cuda.mem_get_info(gpu)
    return total, min(int(total * utilization) - torch.cuda.memory_reserved(gpu), free)


def cache_budget(gpu: torch.device, utilization: float, largest_step: Callable[[], object]) -> int:
    """Runs the step to see what it needs."""
    torch.cuda.reset_peak_memory_stats(gpu)
    largest_step()
    torch.cuda.synchronize(gpu)
    activations = torch.cuda.max_memory_allocated(gpu) - torch.cuda.memory_allocated(gpu)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(gpu)
    return budget_from(free, total, torch.cuda.memory_reserved(gpu), activations, utilization)


def release_unused() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def budget_from(free: int, total: int, weights: int, activations: int, utilization: float) -> int:
    # Twice: graphs have a pool of their own, beside what sampling and warm-ups take.
    working = 2 * activations + _MARGIN_BYTES
    budget = min(int(total * utilization) - weights, free) - working
    if budget <= 0:
        raise StartupError(
            f"the weights take {weights / GIB:.1f} GiB and a step {working / GIB:.1f}, which "
            f"leaves no cache on a GPU of {total / GIB:.1f} GiB with {free / GIB:.1f} free. Raise "
            f"--gpu-memory-utilization ({utilization:g}) or --tp, or lower --max-batch-tokens. "
            f"{SHARING_HINT}"
        )
    return budget


@contextmanager
def explaining_exhaustion(gpu: torch.device, what: str, fix: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        is_exhaustion = any(words in str(error) for words in _EXHAUSTION)
        if gpu.type != "cuda" or not (is_exhaustion or isinstance(error, torch.OutOfMemoryError)):
            raise
        raise StartupError(f"{gpu} has no room for {what}{_describe_room(gpu)}. {fix}") from None


def _describe_room(gpu: torch.device) -> str:
    try:
        free, total = torch.cuda.mem_get_info(gpu)
    except RuntimeError:  # asking takes a context, for which there may be no room either
        return ""
    room = free + torch.cuda.memory_reserved(gpu)
    return f": {room / GIB:.1f} of its {total / GIB:.1f} GiB were free for this rank"
