"""How large a step may be, where no flag says."""

from typing import NamedTuple

from splitserve.common.base.resources import GIB
from splitserve.common.config.settings import EngineSettings


class BatchLimits(NamedTuple):
    tokens: int
    requests: int

    def overridden_by(self, settings: EngineSettings) -> "BatchLimits":
        return BatchLimits(
            settings.max_batch_tokens or self.tokens, settings.max_running or self.requests
        )


CPU_LIMITS = BatchLimits(512, 128)
# By the least GiB that the card has, and the least that the weights leave of the worker's share.
# The first stands in for its speed. The second keeps a step's activations from crowding out the
# cache, or from stopping a model that only just fits.
_GPU_LIMITS = [
    (64, 16, BatchLimits(8192, 512)),
    (32, 8, BatchLimits(4096, 256)),
    (0, 4, BatchLimits(2048, 128)),
]


def gpu_limits(total_bytes: int, spare_bytes: int) -> BatchLimits:
    for total, spare, limits in _GPU_LIMITS:
        if total_bytes >= total * GIB and spare_bytes >= spare * GIB:
            return limits
    return CPU_LIMITS
