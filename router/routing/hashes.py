"""A request's blocks, under the names that workers give them in their events."""

from collections.abc import Iterable

from splitserve.common.base.images import PromptImage, digests_by_position
from splitserve.common.cache.keys import event_hash, extend_keys
from splitserve.common.cache.namespace import CacheNamespace


class BlockHashes:
    """Of a prompt, and later of its reply too. Each block size is hashed once, when needed."""

    def __init__(
        self, prompt: list[int], namespace: CacheNamespace, images: Iterable[PromptImage] = ()
    ) -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.namespace = namespace
        self._images = digests_by_position(images)
        self._chains: dict[int, tuple[list[bytes], list[int]]] = {}

    def reusable(self, block_size: int) -> list[int]:
        """The full blocks before the last token, which is never taken from a cache."""
        keys, hashes = self._chains.setdefault(block_size, ([], []))
        extend_keys(keys, self.tokens, block_size, self.namespace.root, self._images)
        hashes += map(event_hash, keys[len(hashes) :])
        return hashes[: (len(self.tokens) - 1) // block_size]
