"""The settings of `splitserve up`."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from splitserve.common.config.settings import SideSettings, WorkerOptions
from splitserve.router.core.settings import FrontendSettings


class StackSettings(FrontendSettings, WorkerOptions, SideSettings):
    encode: Annotated[int, Field(ge=0, le=64)] = 0
    """Encoders of images. With 0, whichever worker computes a prompt encodes its images."""
    prefill: Annotated[int, Field(ge=0, le=64)] = 1
    """Prefill workers. 0 serves aggregated, which is also the default where there are GPUs, but
    too few for every worker to have its own."""
    decode: Annotated[int, Field(ge=1, le=64)] = 1
    """Decode workers."""

    @model_validator(mode="after")
    def _has_someone_to_hand_off_to(self) -> Self:
        if self.disagg == "always" and not self.prefill:
            raise ValueError("--disagg always needs a prefill worker. Use --prefill 1 or more.")
        return self
