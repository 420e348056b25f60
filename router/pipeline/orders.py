"""What an admin can have a whole fleet do: switch its weights, pause, and sleep.

Each is one change to the catalog. Until that change nothing has happened, and after it every
worker follows by itself. So no failure can leave the fleet between two versions.
"""

import re
from contextlib import AbstractAsyncContextManager
from typing import Literal, Protocol

from splitserve.common.base.errors import InvalidRequestError
from splitserve.common.checkpoint.identity import version_of
from splitserve.common.wire.catalog import OFFERS, WEIGHTS, Catalog
from splitserve.protos.v1.worker_pb2 import CatalogEntry, Hold, Weights

Mode = Literal["wait", "keep", "abort"]
MAX_PATH_LENGTH = 1024
MAX_OFFERS = 4096
_OFFER = re.compile(r"[0-9a-f]{32}@([\w.-]{1,253}|\[[0-9a-fA-F:.]{2,45}\]):\d{1,5}", re.ASCII)
_MODES = {"wait": Hold.MODE_WAIT, "keep": Hold.MODE_KEEP, "abort": Hold.MODE_ABORT}


class Commanded(Protocol):
    """A model's workers, or an engine in this process."""

    catalog: Catalog

    def staging(self, source: str) -> AbstractAsyncContextManager[bytes]:
        """Every worker has those weights ready while the block lasts. Gives their fingerprint."""

    async def settle(self) -> None:
        """Returns once every live worker has obeyed the catalog, and raises if one could not."""


async def update_weights(fleet: Commanded, where: str | list[str], mode: str) -> str:
    """From a checkpoint, or from the addresses of a trainer's offers. Returns their version."""
    source, hold = _source(where), _hold(mode)
    async with fleet.staging(source) as fingerprint:
        weights = Weights(fingerprint=fingerprint, source=source, hold=hold)
        fleet.catalog.change(CatalogEntry(name=WEIGHTS, weights=weights))
        await fleet.settle()
    return version_of(fingerprint)


async def set_hold(fleet: Commanded, name: str, mode: str | None) -> None:
    """`name` is the catalog's PAUSE or SLEEP. With no mode, it ends."""
    fleet.catalog.change(CatalogEntry(name=name, hold=None if mode is None else _hold(mode)))
    await fleet.settle()


def check_path(field: str, path: str) -> None:
    if not (0 < len(path) <= MAX_PATH_LENGTH and path.isprintable()):
        raise InvalidRequestError(field, f"must be 1 to {MAX_PATH_LENGTH} printable characters")


def _source(where: str | list[str]) -> str:
    if isinstance(where, str):
        check_path("weight_dir", where)
        return where
    if not (0 < len(where) <= MAX_OFFERS and all(map(_OFFER.fullmatch, where))):
        raise InvalidRequestError("offers", f"must be the addresses of 1 to {MAX_OFFERS} offers")
    return OFFERS + ",".join(where)


def _hold(mode: str) -> Hold:
    if mode not in _MODES:
        raise InvalidRequestError("mode", f"must be wait, keep or abort, not {mode!r:.100}")
    return Hold(mode=_MODES[mode])
