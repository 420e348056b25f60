"""Names for the contents of full blocks."""

import hashlib
import struct
from collections.abc import Mapping

_KEY_BYTES = 32

Images = Mapping[int, bytes]  # each one's digest, by the position of its first token
_NO_IMAGES: Images = {}


def extend_keys(
    keys: list[bytes], tokens: list[int], block_size: int, root: bytes, images: Images = _NO_IMAGES
) -> None:
    """Appends the keys of the full blocks that `keys` does not cover yet.

    A key hashes its parent's, so it stands for the whole prefix and for the `root` of its
    namespace.
    """
    for index in range(len(keys), len(tokens) // block_size):
        block = tokens[index * block_size : (index + 1) * block_size]
        keys.append(_key(keys[-1] if keys else root, block, index * block_size, images))


def _key(parent: bytes, tokens: list[int], first: int, images: Images) -> bytes:
    content = struct.pack(f"<{len(tokens)}i", *tokens)
    for position in range(first, first + len(tokens)) if images else ():
        if position in images:  # under a negative number, which no token is
            content += struct.pack("<i", first - position - 1) + images[position]
    return hashlib.sha256(parent + content).digest()


def event_hash(key: bytes) -> int:
    """Enough of a key to route by. A collision costs a cache miss, never a wrong block."""
    return int.from_bytes(key[:8])


def tail_key(parent: bytes, tokens: list[int], first: int, images: Images) -> bytes:
    """Of a block that is only partly filled."""
    return b"tail" + _key(parent, tokens, first, images)


def lossy_key(key: bytes) -> bytes:
    """Of the same block, after it has passed through a narrower dtype."""
    return b"lossy" + key


def is_public(key: bytes) -> bool:
    """The others serve only the request that was parked under them, and routers never see them."""
    return len(key) == _KEY_BYTES
