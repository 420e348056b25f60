"""The exports that a worker has open."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from splitserve.common.engine.sequence import Sequence
from splitserve.common.errors import HandoffError


class Leases:
    def __init__(self) -> None:
        self._sequences: dict[str, Sequence] = {}

    def __len__(self) -> int:
        return len(self._sequences)

    @contextmanager
    def grant(self, sequence: Sequence) -> Iterator[str]:
        """The sequence holds the blocks; the lease only names them to readers."""
        lease_id = secrets.token_hex(16)
        self._sequences[lease_id] = sequence
        try:
            yield lease_id
        finally:
            del self._sequences[lease_id]

    def blocks(self, lease_id: str) -> list[int]:
        if lease_id not in self._sequences:
            raise HandoffError("the lease has ended")
        return self._sequences[lease_id].blocks
