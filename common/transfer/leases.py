"""What readers may take from one rank."""

from collections.abc import Iterable

from splitserve.common.base.errors import HandoffError
from splitserve.common.base.spans import Span
from splitserve.common.spec.model import KV, PAGED


class Leases:
    """A sequence holds the blocks and the state slots. A lease only names them to readers."""

    def __init__(self) -> None:
        self._granted: dict[str, tuple[set[int], set[int]]] = {}
        self._bytes: dict[str, Span] = {}

    def __len__(self) -> int:
        return len(self._granted)

    def grant(self, lease_id: str, blocks: Iterable[int] = (), slots: Iterable[int] = ()) -> None:
        granted_blocks, granted_slots = self._granted.setdefault(lease_id, (set(), set()))
        granted_blocks.update(blocks)
        granted_slots.update(slots)

    def grant_bytes(self, lease_id: str, span: Span) -> None:
        """Memory that is in no pool."""
        self._bytes[lease_id] = span

    def covered_bytes(self, lease_id: str) -> Span:
        return self._bytes.get(lease_id, Span(0, 0))

    def revoke(self, lease_id: str) -> None:
        self._bytes.pop(lease_id, None)
        self._granted.pop(lease_id, None)

    def covered(self, lease_id: str, pool: str = KV) -> set[int]:
        if lease_id not in self._granted:
            raise HandoffError("the lease has ended")
        blocks, slots = self._granted[lease_id]
        return blocks if pool in PAGED else slots
