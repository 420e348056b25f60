"""The blocks that readers may take from one rank."""

from splitserve.common.errors import HandoffError


class Leases:
    """A sequence holds the blocks. A lease only names them to readers."""

    def __init__(self) -> None:
        self._blocks: dict[str, set[int]] = {}

    def __len__(self) -> int:
        return len(self._blocks)

    def grant(self, lease_id: str, blocks: list[int]) -> None:
        self._blocks.setdefault(lease_id, set()).update(blocks)

    def revoke(self, lease_id: str) -> None:
        self._blocks.pop(lease_id, None)

    def blocks(self, lease_id: str) -> set[int]:
        if lease_id not in self._blocks:
            raise HandoffError("the lease has ended")
        return self._blocks[lease_id]
