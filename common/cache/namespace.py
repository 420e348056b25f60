"""Everything beside the tokens that decides a block's contents."""

import hashlib
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CacheNamespace:
    """It travels with a request. Requests in different namespaces share no block."""

    weights: bytes = b""  # the model's fingerprint
    salt: str = ""

    @property
    def root(self) -> bytes:
        """The parent of a sequence's first key."""
        return hashlib.sha256(b"salt" + self.weights + self.salt.encode()).digest()
