"""The service token that `up` makes, and the private files in which its user's tools find it."""

import contextlib
import logging
import secrets
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from splitserve.common.base.resources import cache_folder
from splitserve.supervisor.settings import StackSettings

logger = logging.getLogger(__name__)


def make_token(settings: StackSettings) -> str | None:
    """None if the user has given the services credentials."""
    return None if settings.service_token or settings.service_tls_cert else secrets.token_hex(32)


@contextlib.contextmanager
def saved_for(addresses: list[str], token: str) -> Iterator[None]:
    """A file for each worker, so that the token is never sent to any other address."""
    with contextlib.ExitStack() as files:
        try:
            for file in map(_file_of, addresses):
                file.parent.mkdir(0o700, parents=True, exist_ok=True)
                file.unlink(missing_ok=True)  # of a stack that was killed
                file.touch(0o600, exist_ok=False)
                files.callback(file.unlink, missing_ok=True)
                file.write_text(token)
        except OSError as error:
            logger.info("The doctor cannot call these workers (%s). Set XDG_CACHE_HOME.", error)
        yield


def saved_token(address: str) -> str | None:
    """Of the worker at that address, if this user's `up` runs it."""
    try:
        return _file_of(address).read_text()
    except OSError:
        return None


def _file_of(address: str) -> Path:
    return cache_folder() / "tokens" / quote(address.replace("localhost:", "127.0.0.1:"), safe=":")
