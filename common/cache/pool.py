"""Who holds each block. Every block is free, cached (unheld, but still findable) or held."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager


class BlockPool:
    def __init__(self, total: int, on_removed: Callable[[bytes], None] = lambda _: None) -> None:
        """`on_removed` hears of each key that can no longer be found."""
        self._on_removed = on_removed
        self.total = total
        self._free = list(range(total))  # a heap: lowest first gives runs, and touches least memory
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders: Counter[int] = Counter()
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def held(self) -> int:
        return len(self._holders)

    def available(self, keeping: Iterable[int] = ()) -> int:
        """How many blocks could be allocated without evicting any of `keeping`."""
        return self.free + self.cached - sum(block in self._cached for block in keeping)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest run of keys, from the first, that the pool has."""
        blocks = []
        for key in keys:
            if key not in self._block_by_key:
                break
            blocks.append(self._block_by_key[key])
        return blocks

    def findable(self) -> list[bytes]:
        return list(self._block_by_key)

    def allocate(self, count: int) -> list[int]:
        """In ascending order, so that neighbours merge into one read."""
        assert count <= self.available()
        blocks = [heapq.heappop(self._free) if self._free else self._evict() for _ in range(count)]
        self._holders.update(blocks)
        return sorted(blocks)

    def hold(self, blocks: list[int]) -> None:
        for block in blocks:
            assert block in self._holders or block in self._cached
            self._cached.pop(block, None)
            self._holders[block] += 1

    def release(self, blocks: list[int]) -> None:
        # Last first: a block is of no use without those before it, so it must be evicted sooner.
        for block in reversed(blocks):
            assert block in self._holders
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._key_by_block:
                self._cached[block] = None
            else:
                heapq.heappush(self._free, block)

    @contextmanager
    def pinned(self, blocks: list[int]) -> Iterator[None]:
        self.hold(blocks)
        try:
            yield
        finally:
            self.release(blocks)

    def publish(self, block: int, key: bytes) -> bool:
        """Makes a full, held block findable, unless another held one already has its contents.

        Returns whether the key is new.
        """
        is_new = not self._free_if_only_cached(key) and key not in self._block_by_key
        if self._block_by_key.setdefault(key, block) == block:
            self._key_by_block[block] = key
        return is_new

    def discard(self, key: bytes) -> None:
        if self._free_if_only_cached(key):
            self._on_removed(key)

    def _free_if_only_cached(self, key: bytes) -> bool:
        block = self._block_by_key.get(key)
        if block is None or block not in self._cached:
            return False
        del self._cached[block], self._block_by_key[key], self._key_by_block[block]
        heapq.heappush(self._free, block)
        return True

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        del self._block_by_key[key := self._key_by_block.pop(block)]
        self._on_removed(key)
        return block
