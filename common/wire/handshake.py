"""What two workers must agree on before any byte moves between them."""

from dataclasses import dataclass

from splitserve.common.base.errors import HandoffError
from splitserve.common.checkpoint.identity import Identity


@dataclass(frozen=True, slots=True)
class Versions:
    """Of the handoff protocol. A field or a message that is safe to skip needs no new version.

    Workers with none in common exchange no state, and each computes its own prompts. So a fleet
    can always be upgraded a worker at a time.
    """

    oldest: int
    newest: int

    def __str__(self) -> str:
        return f"{self.oldest} to {self.newest}"

    def newest_shared(self, other: "Versions") -> int | None:
        version = min(self.newest, other.newest)
        return version if version >= max(self.oldest, other.oldest) else None


VERSIONS = Versions(3, 3)


@dataclass(frozen=True, slots=True)
class Handshake:
    versions: Versions
    fingerprint: bytes
    identity: Identity  # only explains a difference in the fingerprint

    def agree(self, other: "Handshake") -> int:
        """The protocol version to use. Raises with what differs."""
        if (version := self.versions.newest_shared(other.versions)) is None:
            raise HandoffError(
                f"one speaks protocol versions {self.versions} and the other {other.versions}. "
                "Upgrade the older one."
            )
        if self.fingerprint != other.fingerprint:
            differences = self.identity.differences(other.identity) or "fingerprint"
            raise HandoffError(f"one has another model: they differ in {differences}.")
        return version
