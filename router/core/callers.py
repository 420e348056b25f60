"""Tells from a key whose it is, and follows the tenants' file as it changes."""

import hashlib
import logging

from splitserve.common.base.errors import StartupError
from splitserve.router.core.settings import FrontendSettings
from splitserve.router.core.tenants import MAX_FILE_BYTES, OPERATOR, Tenant, parse_tenants

logger = logging.getLogger(__name__)


class Callers:
    def __init__(self, settings: FrontendSettings) -> None:
        """Raises `StartupError` if the file is broken."""
        self.needs_key = bool(settings.tenants or settings.api_key)
        self.stream_key = _stream_key(settings)
        self._path = settings.tenants
        self._reserved = [key for key in (settings.api_key, settings.admin_key) if key]
        self._operator = {_digest(settings.api_key): OPERATOR} if settings.api_key else {}
        self._by_key = self._operator
        self._data: bytes | None = None
        self._problem = ""
        self._read()
        if settings.tenants and not self.stream_key:
            raise StartupError(
                "--tenants needs a secret to sign resume points with, or tenants could forge them. "
                "Give every router the same --api-key, --admin-key or --service-token."
            )

    def with_key(self, key: str) -> Tenant | None:
        """Keys are looked up by digest, so the time taken tells nothing of them."""
        return self._by_key.get(_digest(key)) if self.needs_key else OPERATOR

    def reload(self) -> None:
        """It blocks. The last good file stays in force."""
        try:
            self._read()
            self._problem = ""
        except StartupError as error:
            if str(error) != self._problem:
                logger.error("Keeping the tenants as they were. %s", error)
            self._problem = str(error)

    def _read(self) -> None:
        """Contents are compared, as Kubernetes swaps a link and an editor may keep the time."""
        if self._path is None:
            return
        try:
            with self._path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise StartupError(f"--tenants: cannot read {self._path} ({error.strerror}).") from None
        if data != self._data:
            tenants = parse_tenants(self._path, data, self._reserved)
            self._by_key = self._operator | {_digest(k): t for t in tenants for k in t.keys}
            self._data = data
            logger.info("Read %d tenants from %s", len(tenants), self._path)


def _stream_key(settings: FrontendSettings) -> bytes:
    """Signs resume points. It is the best secret that all routers already share."""
    return (settings.service_token or settings.admin_key or settings.api_key or "").encode()


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
