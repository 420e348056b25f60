"""Deals a machine's GPUs out to a stack's workers."""

import ctypes
from collections import Counter

from splitserve.common.settings import Role, WorkerSettings

Plans = list[tuple[Role, WorkerSettings]]


def count_gpus() -> int:
    """Asks the driver, which honours CUDA_VISIBLE_DEVICES, without loading torch."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def deal_gpus(plans: Plans, count: int) -> Plans:
    """In turn. Where there are too few, workers share a GPU and divide its memory."""
    if not count:
        return plans
    taken, next_gpu = [], plans[0][1].first_gpu
    for _, worker in plans:
        taken.append([(next_gpu + rank) % count for rank in range(worker.topology.size)])
        next_gpu += worker.topology.size
    users = Counter(gpu for gpus in taken for gpu in set(gpus))

    def placed(worker: WorkerSettings, gpus: list[int]) -> WorkerSettings:
        share = worker.gpu_memory_utilization / max(users[gpu] for gpu in gpus)
        return worker.model_copy(update={"first_gpu": gpus[0], "gpu_memory_utilization": share})

    return [(role, placed(worker, gpus)) for (role, worker), gpus in zip(plans, taken, strict=True)]
