"""How much of a GPU is left for the cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from splitserve.common.engine.sizing import GIB
from splitserve.common.errors import StartupError

_MARGIN_BYTES = 512 << 20  # for what CUDA, NCCL and UCX allocate behind torch's back


def cache_budget(gpu: torch.device, utilization: float, largest_step: Callable[[], object]) -> int:
    """Runs the step to see what it needs."""
    torch.cuda.reset_peak_memory_stats(gpu)
    largest_step()
    torch.cuda.synchronize(gpu)
    activations = torch.cuda.max_memory_allocated(gpu) - torch.cuda.memory_allocated(gpu)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(gpu)
    return budget_from(free, total, torch.cuda.memory_reserved(gpu), activations, utilization)


def budget_from(free: int, total: int, weights: int, activations: int, utilization: float) -> int:
    # Twice: graphs have a pool of their own, beside what sampling and warm-ups take.
    working = 2 * activations + _MARGIN_BYTES
    budget = min(int(total * utilization) - weights, free) - working
    if budget <= 0:
        raise StartupError(
            f"the weights take {weights / GIB:.1f} GiB and a step {working / GIB:.1f}, which "
            f"leaves no cache on a GPU of {total / GIB:.1f} GiB with {free / GIB:.1f} free. Raise "
            f"--gpu-memory-utilization ({utilization:g}) or --tp, or lower --max-batch-tokens."
        )
    return budget


@contextmanager
def explaining_exhaustion(gpu: torch.device, what: str, fix: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        free, total = torch.cuda.mem_get_info(gpu)
        room = free + torch.cuda.memory_reserved(gpu)
        raise StartupError(
            f"{gpu} has no room for {what}: {room / GIB:.1f} of its {total / GIB:.1f} GiB were "
            f"free for this rank. {fix}"
        ) from None
