"""Where stored responses lie. A record is a few named byte strings, which expire together."""

import time
from abc import ABC, abstractmethod
from collections import OrderedDict
from typing import NamedTuple

Record = dict[str, bytes]

_OVERHEAD_BYTES = 1024  # of a record's key and Python objects


class Storage(ABC):
    """Its methods raise `UnavailableError` if it cannot be reached."""

    @abstractmethod
    async def put(self, key: str, record: Record) -> bool:
        """Whether it had room."""

    @abstractmethod
    async def get(self, key: str, part: str) -> bytes | None: ...

    @abstractmethod
    async def delete(self, key: str) -> bool:
        """Whether there was one."""

    async def open(self) -> None:  # noqa: B027
        """Raises `StartupError` if it can never work."""

    async def close(self) -> None: ...  # noqa: B027


class _Entry(NamedTuple):
    record: Record
    size: int
    expires_at: float


class MemoryStorage(Storage):
    """When it is full, the oldest records go."""

    def __init__(self, most_bytes: int, seconds: int) -> None:
        self._most_bytes = most_bytes
        self._seconds = seconds
        self._entries = OrderedDict[str, _Entry]()  # oldest first, and so in the order of expiry
        self._bytes = 0

    async def put(self, key: str, record: Record) -> bool:
        size = _OVERHEAD_BYTES + sum(map(len, record.values()))
        if size > self._most_bytes:
            return False
        self._entries[key] = _Entry(record, size, time.monotonic() + self._seconds)
        self._bytes += size
        self._trim()
        return True

    async def get(self, key: str, part: str) -> bytes | None:
        self._trim()
        return entry.record[part] if (entry := self._entries.get(key)) else None

    async def delete(self, key: str) -> bool:
        self._trim()
        return self._remove(key)

    def _trim(self) -> None:
        now = time.monotonic()
        while self._entries:
            key, oldest = next(iter(self._entries.items()))
            if self._bytes <= self._most_bytes and now < oldest.expires_at:
                return
            self._remove(key)

    def _remove(self, key: str) -> bool:
        if entry := self._entries.pop(key, None):
            self._bytes -= entry.size
        return entry is not None
