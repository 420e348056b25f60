"""What tenants are owed of something that they compete for."""

from collections import Counter
from dataclasses import dataclass, field

# Of a limit, what all may hold together while those below their share are let in.
_OVERDRAFT = 2


@dataclass(frozen=True, slots=True)
class Share:
    tenant: str = ""
    weight: float = field(default=1, compare=False)


def has_room(limit: float, held: Counter[Share], share: Share) -> bool:
    """For one more. What others have filled is still open to a tenant below its share."""
    if (total := held.total()) < limit:
        return True
    weights = share.weight + sum(other.weight for other in +held if other != share)
    return total < _OVERDRAFT * limit and held[share] < limit * share.weight / weights
