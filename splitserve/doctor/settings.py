"""The settings of `splitserve doctor`."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from splitserve.common.config.settings import Addresses, Secret, ServiceCredentials


class DoctorSettings(ServiceCredentials):
    url: Annotated[str, Field(pattern=r"^(https?://)?[^\s/]+(/\S*)?$")] | None = None
    """A router's HTTP address. Its workers are examined, in place of this machine."""
    workers: Addresses = ()
    """host:port of each worker to examine, separated by commas."""
    api_key: Secret = None
    """The router's API key."""
    tls_ca: Path | None = None
    """The authority of the router's certificate, or that certificate. Default: the system's."""
