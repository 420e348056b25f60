"""What readers may take from one rank."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from splitserve.common.base.errors import HandoffError
from splitserve.common.base.spans import Span


@dataclass(slots=True)
class Coverage:
    blocks: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))  # by group
    other_bytes: Span = Span(0, 0)  # of memory that is in no pool


class Leases:
    """A sequence holds the blocks. A lease only names them to readers."""

    def __init__(self) -> None:
        self._granted: dict[str, Coverage] = {}

    def __len__(self) -> int:
        return len(self._granted)

    def grant(self, lease_id: str, blocks_by_group: Iterable[Iterable[int]] = ()) -> None:
        coverage = self._granted.setdefault(lease_id, Coverage())
        for group, blocks in enumerate(blocks_by_group):
            coverage.blocks[group].update(blocks)

    def revoke(self, lease_id: str) -> None:
        self._granted.pop(lease_id, None)

    def covered(self, lease_id: str) -> Coverage:
        if lease_id not in self._granted:
            raise HandoffError("the lease has ended")
        return self._granted[lease_id]
