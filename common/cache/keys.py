"""Names for the contents of full blocks."""

import hashlib
import struct

_KEY_BYTES = 32


def extend_keys(keys: list[bytes], tokens: list[int], block_size: int, root: bytes) -> None:
    """Appends the keys of the full blocks that `keys` does not cover yet.

    A key hashes its parent's, so it stands for the whole prefix and for the `root` of its
    namespace.
    """
    for index in range(len(keys), len(tokens) // block_size):
        block = tokens[index * block_size : (index + 1) * block_size]
        parent = keys[-1] if keys else root
        keys.append(hashlib.sha256(parent + struct.pack(f"<{block_size}i", *block)).digest())


def event_hash(key: bytes) -> int:
    """Enough of a key to route by. A collision costs a cache miss, never a wrong block."""
    return int.from_bytes(key[:8])


def tail_key(parent: bytes, tokens: list[int]) -> bytes:
    """Of a block that is only partly filled."""
    return b"tail" + hashlib.sha256(parent + struct.pack(f"<{len(tokens)}i", *tokens)).digest()


def lossy_key(key: bytes) -> bytes:
    """Of the same block, after it has passed through a narrower dtype."""
    return b"lossy" + key


def is_public(key: bytes) -> bool:
    """The others serve only the request that was parked under them, and routers never see them."""
    return len(key) == _KEY_BYTES
