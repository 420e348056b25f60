"""The router's settings."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from splitserve.common.settings import Addresses, ModelSettings, Port, ServiceSettings


class FrontendSettings(ServiceSettings, ModelSettings):
    http_port: Port = 8000
    """The HTTP port. 0 picks a free one."""
    served_model_name: str | None = None
    """The name that clients use. Default: MODEL."""
    chat_template: Path | None = None
    """A Jinja file to use in place of the checkpoint's chat template."""
    disagg: Literal["auto", "always", "never"] = "auto"
    """When a prefill worker computes the prompt. auto: unless decode has nearly all of it."""


class RouterSettings(FrontendSettings):
    prefill_workers: Addresses = ()
    """host:port of each prefill worker, separated by commas."""
    decode_workers: Annotated[Addresses, Field(min_length=1)]
    """host:port of each decode worker, separated by commas."""

    @model_validator(mode="after")
    def _has_someone_to_hand_off_to(self) -> Self:
        if self.disagg == "always" and not self.prefill_workers:
            raise ValueError("--disagg always needs a prefill worker. Add --prefill-workers.")
        return self
