"""What readers may take from one rank."""

from collections.abc import Iterable

from splitserve.common.errors import HandoffError
from splitserve.common.models.spec import KV, PAGED


class Leases:
    """A sequence holds the blocks and the state slots. A lease only names them to readers."""

    def __init__(self) -> None:
        self._granted: dict[str, tuple[set[int], set[int]]] = {}

    def __len__(self) -> int:
        return len(self._granted)

    def grant(self, lease_id: str, blocks: Iterable[int] = (), slots: Iterable[int] = ()) -> None:
        granted_blocks, granted_slots = self._granted.setdefault(lease_id, (set(), set()))
        granted_blocks.update(blocks)
        granted_slots.update(slots)

    def revoke(self, lease_id: str) -> None:
        self._granted.pop(lease_id, None)

    def covered(self, lease_id: str, pool: str = KV) -> set[int]:
        if lease_id not in self._granted:
            raise HandoffError("the lease has ended")
        blocks, slots = self._granted[lease_id]
        return blocks if pool in PAGED else slots
