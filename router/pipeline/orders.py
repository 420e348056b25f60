"""What an admin can have a whole fleet do: switch its weights, pause, and sleep.

Each is one change to the catalog. Until that change nothing has happened, and after it every
worker follows by itself. So no failure can leave the fleet between two versions.
"""

import re
from contextlib import AbstractAsyncContextManager
from typing import Literal, Protocol

from splitserve.common.base.errors import InvalidRequestError, UnavailableError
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

    def staging(self, source: str) -> AbstractAsyncContextManager[Weights]:
        """Every worker has those weights ready while the block lasts."""

    async def share_catalog(self) -> None: ...

    async def settle(self, order: str) -> str:
        """Once every live worker has dealt with the catalog: why one could not obey that order."""

    def decodes_with(self, fingerprint: bytes) -> bool: ...


async def update_weights(fleet: Commanded, where: str | list[str], mode: str) -> str:
    """From a checkpoint, or from the addresses of a trainer's offers. Returns their version."""
    source, hold = _source(where), _hold(mode)
    async with fleet.staging(source) as weights:
        weights.MergeFrom(Weights(source=source, hold=hold))
        await fleet.share_catalog()
        before = CatalogEntry(name=WEIGHTS, weights=fleet.catalog.weights)
        problem = await _give(fleet, CatalogEntry(name=WEIGHTS, weights=weights))
    if problem and not fleet.decodes_with(weights.fingerprint):
        await _give(fleet, before)
        raise UnavailableError(f"the update was taken back, as {problem}")
    _raise_if_disobeyed(problem)
    return version_of(weights.fingerprint)


async def set_hold(fleet: Commanded, name: str, mode: str | None) -> None:
    """`name` is the catalog's PAUSE or SLEEP. With no mode, it ends."""
    order = CatalogEntry(name=name, hold=None if mode is None else _hold(mode))
    await fleet.share_catalog()  # so that it outranks all earlier ones, whatever the clocks say
    _raise_if_disobeyed(await _give(fleet, order))


async def _give(fleet: Commanded, order: CatalogEntry) -> str:
    fleet.catalog.change(order)
    problem = await fleet.settle(order.name)
    if not fleet.catalog.stands(order):
        raise UnavailableError(f"a later change to {order.name} has replaced this one")
    return problem


def _raise_if_disobeyed(problem: str) -> None:
    if problem:
        raise UnavailableError(f"the order stands, but {problem}")


def check_path(field: str, path: str) -> None:
    if not (0 < len(path) <= MAX_PATH_LENGTH and path.isprintable()):
        raise InvalidRequestError(field, f"must be 1 to {MAX_PATH_LENGTH} printable characters")


def _source(where: str | list[str]) -> str:
    if isinstance(where, str):
        check_path("weight_dir", where)
        if where.startswith(OFFERS):
            raise InvalidRequestError("weight_dir", f"cannot begin with {OFFERS} Use ./{OFFERS}")
        return where
    if not (0 < len(where) <= MAX_OFFERS and all(map(_OFFER.fullmatch, where))):
        raise InvalidRequestError("offers", f"must be the addresses of 1 to {MAX_OFFERS} offers")
    return OFFERS + ",".join(where)


def _hold(mode: str) -> Hold:
    if mode not in _MODES:
        raise InvalidRequestError("mode", f"must be wait, keep or abort, not {mode!r:.100}")
    return Hold(mode=_MODES[mode])
