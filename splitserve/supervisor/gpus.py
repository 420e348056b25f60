"""Deals a machine's GPUs out to a stack's workers."""

import logging
from collections import Counter

from splitserve.common.config.settings import ProcessRole, WorkerSettings
from splitserve.supervisor.settings import StackSettings

logger = logging.getLogger(__name__)

Plans = list[tuple[ProcessRole, WorkerSettings]]


def fit_to_gpus(stack: StackSettings, count: int) -> StackSettings:
    """Drops the default prefill worker where it could not have GPUs of its own.

    On a shared GPU it would take turns with decode, and hold a second copy of the weights.
    """
    given = stack.model_fields_set
    is_wanted = stack.disagg == "always" or any(name.startswith("prefill") for name in given)
    needed = stack.side("prefill").topology.size + stack.decode * stack.side("decode").topology.size
    needed += stack.encode
    if is_wanted or not 0 < count < needed:
        return stack
    logger.info(
        "Serving aggregated, as a prefill worker would need %d GPUs in all, and this machine has "
        "%d. With --prefill 1 it shares, and loads a second copy of the model",
        needed,
        count,
    )
    return stack.model_copy(update={"prefill": 0})


def deal_gpus(plans: Plans, count: int) -> Plans:
    """In turn. Where there are too few, workers share a GPU and divide its memory."""
    if not count:
        return plans
    taken, next_gpu = [], plans[0][1].first_gpu
    for _, worker in plans:
        taken.append([(next_gpu + rank) % count for rank in range(worker.topology.size)])
        next_gpu += worker.topology.size
    users = Counter(gpu for gpus in taken for gpu in set(gpus))
    if shared := sorted(gpu for gpu in users if users[gpu] > 1):
        logger.info("Workers share GPUs %s, and each has its weights and cache in its part", shared)

    def placed(worker: WorkerSettings, gpus: list[int]) -> WorkerSettings:
        share = worker.gpu_memory_utilization / max(users[gpu] for gpu in gpus)
        return worker.model_copy(update={"first_gpu": gpus[0], "gpu_memory_utilization": share})

    return [(role, placed(worker, gpus)) for (role, worker), gpus in zip(plans, taken, strict=True)]
