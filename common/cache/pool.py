"""Who holds each block. Every block is free, cached (unheld, but still findable) or held.

A pool may have a second, in host memory, below it. What it evicts goes there, and comes back
when it is claimed. A key is in one tier at a time.

A block may have *deferred* pages, which are filled later than the model's own, or never. Its
watermark says how many of its positions they hold, and goes wherever its contents go.
"""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable
from typing import Literal, NamedTuple


class Copy(NamedTuple):
    """Of one block. It must be done before the next use of its source or its target."""

    group: int
    direction: Literal["within", "to_host", "from_host"]
    source: int
    target: int


class BlockPool:
    def __init__(
        self,
        total: int,
        on_removed: Callable[[bytes], None] = lambda _: None,
        host_total: int = 0,
        group: int = 0,
    ) -> None:
        """`on_removed` hears of each key that can no longer be found."""
        self.group = group
        self.total = total
        self.watermarks = [0] * total
        self.host = BlockPool(host_total, on_removed) if host_total else None
        self.copies: list[Copy] = []  # that are due, in order
        self._on_removed = on_removed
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

    def __contains__(self, key: bytes) -> bool:
        return key in self._block_by_key or (self.host is not None and key in self.host)

    def is_held(self, key: bytes) -> bool:
        return self._block_by_key.get(key) in self._holders

    def findable(self) -> list[bytes]:
        return [*self._block_by_key, *(self.host.findable() if self.host else ())]

    def available(self, claiming: Collection[bytes] = ()) -> int:
        """How many blocks could be allocated after claiming those. Negative if they do not fit."""
        unheld = len(self._free) + len(self._cached)
        return unheld - sum(not self.is_held(key) for key in claiming) if claiming else unheld

    def freed_by(self, blocks: Iterable[int], claiming: Iterable[bytes] = ()) -> int:
        """How many more would be available after releasing those blocks."""
        claimed = {self._block_by_key.get(key) for key in claiming}
        releases = Counter(blocks).items()
        return sum(self._holders[block] == n and block not in claimed for block, n in releases)

    def allocate(self, count: int) -> list[int]:
        """In ascending order, so that neighbours merge into one read."""
        assert count <= self.available()
        return sorted([self.allocate_one() for _ in range(count)])

    def allocate_one(self) -> int:
        block = heapq.heappop(self._free) if self._free else self._evict()
        self._holders[block], self.watermarks[block] = 1, 0
        return block

    def duplicate(self, block: int) -> int:
        twin = self.allocate_one()
        self.copies.append(Copy(self.group, "within", block, twin))
        self.watermarks[twin] = self.watermarks[block]
        return twin

    def claim(self, keys: list[bytes]) -> list[int]:
        """Holds the blocks of those keys, which must all be in the pool."""
        self.hold([self._block_by_key[key] for key in keys if key in self._block_by_key])
        if away := [key for key in keys if key not in self._block_by_key]:
            assert self.host is not None
            for key, source in zip(away, self.host.claim(away), strict=True):
                block = self.allocate_one()
                self.copies.append(Copy(self.group, "from_host", source, block))
                self.watermarks[block] = self.host.watermarks[source]
                self.host._unlink(key)
                self.host.release([source])
                self._link(block, key)
        return [self._block_by_key[key] for key in keys]

    def hold(self, blocks: list[int]) -> None:
        for block in blocks:
            assert block in self._holders or block in self._cached
            self._cached.pop(block, None)
            self._holders[block] += 1

    def release(self, blocks: list[int], evict_first: bool = False) -> None:
        # Last first: a block is of no use without those before it, so it must be evicted sooner.
        for block in reversed(blocks):
            assert block in self._holders
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._key_by_block:
                self._cached[block] = None
                if evict_first:
                    self._cached.move_to_end(block, last=False)
            else:
                heapq.heappush(self._free, block)

    def publish(self, block: int, key: bytes) -> bool:
        """Makes a held block findable, unless it is so already or another held one has the key.

        Returns whether the key is new.
        """
        is_new = key not in self
        if block in self._key_by_block or not (is_new or self._free_if_only_cached(key)):
            return False
        self._link(block, key)
        return is_new

    def withdraw(self, key: bytes) -> None:
        """Makes a held block its holders' own again."""
        self._unlink(key)
        self._on_removed(key)

    def discard(self, key: bytes) -> None:
        if self._free_if_only_cached(key):
            self._on_removed(key)

    def evict_all(self) -> None:
        while self._cached:
            heapq.heappush(self._free, self._evict())

    def _link(self, block: int, key: bytes) -> None:
        self._block_by_key[key], self._key_by_block[block] = block, key

    def _unlink(self, key: bytes) -> None:
        del self._key_by_block[self._block_by_key.pop(key)]

    def _free_if_only_cached(self, key: bytes) -> bool:
        block = self._block_by_key.get(key)
        if block is None:
            return self.host is not None and self.host._free_if_only_cached(key)
        if block not in self._cached:
            return False
        del self._cached[block]
        self._unlink(key)
        heapq.heappush(self._free, block)
        return True

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        self._unlink(key := self._key_by_block[block])
        if self.host is not None and self.host.available():
            target = self.host.allocate_one()
            self.copies.append(Copy(self.group, "to_host", block, target))
            self.host.watermarks[target] = self.watermarks[block]
            self.host._link(target, key)
            self.host.release([target])
        else:
            self._on_removed(key)
        return block
