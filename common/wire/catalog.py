"""What admins have changed in a running fleet: its adapters, its weights, and whether it runs.

Every router and every worker has a copy, and a router merges its own with any that differs. The
latest change to a name wins. So all come to agree, and a change lasts while any one process does.
"""

import hashlib
import time
from collections.abc import Iterable

from splitserve.common.checkpoint.adapter import Adapter
from splitserve.common.wire.namespace import adapter_from_proto
from splitserve.protos.v1.worker_pb2 import CatalogEntry, Hold, Weights

MAX_ADAPTERS = 2048
_MOST_REMOVALS = 2048  # that are remembered, so that an old copy cannot bring a name back
# The names of the orders that workers obey. No adapter's has a space.
WEIGHTS, PAUSE, SLEEP = _ORDERS = "the weights", "the pause", "the sleep"
OFFERS = "offers:"  # begins a source of weights that lists a trainer's, separated by commas


class Catalog:
    def __init__(self) -> None:
        self.adapters: dict[str, Adapter] = {}
        self.digest = b""  # equal between copies that agree
        self._entries: dict[str, CatalogEntry] = {}

    @property
    def entries(self) -> list[CatalogEntry]:
        return list(self._entries.values())

    @property
    def weights(self) -> Weights | None:
        """None until the first update."""
        return self._entries[WEIGHTS].weights if self._has(WEIGHTS) else None

    @property
    def hold(self) -> Hold | None:
        """While the fleet is paused or asleep."""
        return next((self._entries[name].hold for name in (PAUSE, SLEEP) if self._has(name)), None)

    @property
    def sleeps(self) -> bool:
        return self._has(SLEEP)

    @property
    def orders(self) -> int:
        """It grows with a change to any of them, even one that is older than another's."""
        return sum(self._entries[name].stamp for name in _ORDERS if name in self._entries)

    def stands(self, entry: CatalogEntry) -> bool:
        return self._entries.get(entry.name) == entry

    def change(self, entry: CatalogEntry) -> None:
        """With no value it removes the name. It wins over all known here, whatever clocks say."""
        entry.stamp = max([time.time_ns(), *(other.stamp + 1 for other in self._entries.values())])
        self.merge([entry])

    def merge(self, entries: Iterable[CatalogEntry]) -> None:
        every = sorted([*self._entries.values(), *entries], key=_precedence)
        latest = {entry.name: entry for entry in every}
        removals = [
            entry
            for entry in sorted(latest.values(), key=_precedence)
            if not (entry.WhichOneof("value") or entry.name in _ORDERS)
        ]
        for entry in removals[:-_MOST_REMOVALS]:
            del latest[entry.name]
        self._entries = dict(sorted(latest.items()))
        named = ((name, adapter_from_proto(e.adapter)) for name, e in self._entries.items())
        self.adapters = {name: adapter for name, adapter in named if adapter}
        content = b"".join(entry.SerializeToString() for entry in self._entries.values())
        self.digest = hashlib.sha256(content).digest() if content else b""

    def _has(self, name: str) -> bool:
        return name in self._entries and self._entries[name].WhichOneof("value") is not None


def offers_in(source: str) -> list[str]:
    """Empty if those weights are a checkpoint's."""
    return source.removeprefix(OFFERS).split(",") if source.startswith(OFFERS) else []


def must_switch(wanted: Weights, present: bytes, original: bytes) -> bool:
    """For a process with the fingerprints that it has, and that it started with."""
    keeps_its_own = wanted.original and present == original
    return present != wanted.fingerprint and not keeps_its_own


def _precedence(entry: CatalogEntry) -> tuple[int, bytes]:
    return entry.stamp, entry.SerializeToString()
