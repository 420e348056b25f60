"""Everything beside the tokens that decides a block's contents."""

import hashlib
from dataclasses import dataclass

from splitserve.common.checkpoint.adapter import Adapter


@dataclass(frozen=True, slots=True)
class CacheNamespace:
    """It travels with a request. Requests in different namespaces share no block."""

    weights: bytes = b""  # the model's fingerprint
    salt: str = ""
    adapter: Adapter | None = None

    @property
    def label(self) -> str:
        """For KV events. Empty if a reader can know its blocks by their tokens alone."""
        return self.salt + (self.adapter.digest.hex() if self.adapter else "")

    @property
    def root(self) -> bytes:
        """The parent of a sequence's first key."""
        kind = b"lora" + self.adapter.digest if self.adapter else b"salt"
        return hashlib.sha256(kind + self.weights + self.salt.encode()).digest()
