"""The adapters that have been loaded into a running fleet, by name.

Every router and every worker has a copy, and a router merges its own with any that differs. The
latest change to a name wins. So all come to agree, and the names last while any one process does.
"""

import hashlib
import time
from collections.abc import Iterable

from splitserve.common.checkpoint.adapter import Adapter
from splitserve.common.wire.namespace import adapter_from_proto, adapter_to_proto
from splitserve.protos.v1.worker_pb2 import CatalogEntry

MAX_ADAPTERS = 2048
_MOST_REMOVALS = 2048  # that are remembered, so that an old copy cannot bring a name back


class AdapterCatalog:
    def __init__(self) -> None:
        self.adapters: dict[str, Adapter] = {}
        self.digest = b""  # equal between copies that agree
        self._entries: dict[str, CatalogEntry] = {}

    @property
    def entries(self) -> list[CatalogEntry]:
        return list(self._entries.values())

    def set(self, name: str, adapter: Adapter | None) -> None:
        """None removes it. The change wins over any that is known here, whatever the clocks say."""
        stamp = max([time.time_ns(), *(entry.stamp + 1 for entry in self._entries.values())])
        self.merge([CatalogEntry(name=name, stamp=stamp, adapter=adapter_to_proto(adapter))])

    def merge(self, entries: Iterable[CatalogEntry]) -> None:
        every = sorted([*self._entries.values(), *entries], key=_precedence)
        latest = {entry.name: entry for entry in every}
        removals = [e for e in sorted(latest.values(), key=_precedence) if not e.adapter.digest]
        for entry in removals[:-_MOST_REMOVALS]:
            del latest[entry.name]
        self._entries = dict(sorted(latest.items()))
        named = ((name, adapter_from_proto(e.adapter)) for name, e in self._entries.items())
        self.adapters = {name: adapter for name, adapter in named if adapter}
        content = b"".join(entry.SerializeToString() for entry in self._entries.values())
        self.digest = hashlib.sha256(content).digest() if content else b""


def _precedence(entry: CatalogEntry) -> tuple[int, bytes, str, str]:
    return entry.stamp, entry.adapter.digest, entry.adapter.source, entry.name
