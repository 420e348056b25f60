"""The flags of `splitserve plan`."""

import math
from typing import Annotated, Literal

from pydantic import Field, field_validator

from splitserve.common.base.resources import GIB
from splitserve.common.config.settings import Count, EngineSettings, Role, SideSettings

# In MiB, as `nvidia-smi` reports them.
GPUS = {
    "l4": 23034,
    "a10": 23028,
    "rtx4090": 24564,
    "a100-40gb": 40960,
    "l40s": 46068,
    "a100": 81920,
    "h100": 81559,
    "h200": 143771,
    "b200": 183359,
}
_MOST_GIB = 4096


def gpu_bytes(gpu: str) -> int:
    if gpu.lower() in GPUS:
        return GPUS[gpu.lower()] << 20
    try:
        size = float(gpu)
    except ValueError:
        size = math.nan
    if not 1 <= size <= _MOST_GIB:
        raise ValueError(f"it must be from 1 to {_MOST_GIB} GiB, or one of {', '.join(GPUS)}")
    return int(size * GIB)


class PlanSettings(SideSettings):
    tokens: Annotated[int, Field(ge=1, le=2**20)] = 4096
    """The length of the prompt."""
    gpu: str | None = None
    """Checks that each rank fits this GPU: a name such as h100, or a size in GiB."""
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = 0.9
    """The workers' share of each GPU's memory."""
    quantize: Literal["none", "int4", "int8", "fp8"] = "none"
    """What the workers quantise float matrices to."""
    deterministic: bool = False
    """Divides the matrices between ranks as workers with this flag do."""
    language_model_only: bool = False
    """Leaves out the vision tower."""
    max_model_len: Annotated[int, Field(ge=2)] | None = None
    """The workers' longest request. Default: the model's context."""
    max_batch_tokens: Count | None = None
    """The most tokens in the workers' steps. Default: what they choose on that GPU."""
    max_running: Count | None = None
    """The most requests that a worker runs at once. Default: what it chooses on that GPU."""

    def worker(self, role: Role) -> EngineSettings:
        return EngineSettings(
            **self.side(role).model_dump(include=set(EngineSettings.model_fields))
        )

    @field_validator("gpu")
    @classmethod
    def _is_known(cls, gpu: str | None) -> str | None:
        if gpu is not None:
            gpu_bytes(gpu)
        return gpu
