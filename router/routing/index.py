"""Which worker has which blocks.

A block's hash stands for the whole prefix that it ends, so there is no tree: a table from hashes to
holders, with a bit for each worker, finds every worker's hit in one pass over a prompt.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from splitserve.router.routing.hashes import BlockHashes
from splitserve.router.routing.types import Hit

Holders = dict[int, int]


class Shelf:
    """One worker's hashes of one kind, entered in a table that it shares with the others."""

    def __init__(self, table: Holders, bit: int) -> None:
        # Not a set, which the garbage collector would walk: a tenth of a second for a million.
        self.hashes: dict[int, None] = {}
        self.checksum = 0  # their XOR, by which two indexes can be compared
        self._table = table
        self._bit = bit

    def add(self, hashes: Iterable[int]) -> None:
        table, bit = self._table, self._bit
        for block in set(hashes).difference(self.hashes):
            self.hashes[block] = None
            self.checksum ^= block
            # Most blocks have one holder, and then share its integer.
            table[block] = table[block] | bit if block in table else bit

    def remove(self, hashes: Iterable[int]) -> None:
        table = self._table
        for block in self.hashes.keys() & hashes:
            del self.hashes[block]
            self.checksum ^= block
            if holders := table[block] ^ self._bit:
                table[block] = holders
            else:
                del table[block]

    def replace(self, hashes: Iterable[int]) -> None:
        wanted = set(hashes)
        self.remove(self.hashes.keys() - wanted)
        self.add(wanted)


@dataclass(slots=True, eq=False)
class Claim:
    """Blocks that a worker should have, and a checkpoint after them, before any event says so."""

    hashes: list[int]
    computed: bool = False


class IndexedCache:
    def __init__(
        self, blocks: Holders, checkpoints: Holders, bit: int, block_size: int, recurrent: bool
    ) -> None:
        self.bit = bit
        self.block_size = block_size
        self.recurrent = recurrent
        self.blocks = Shelf(blocks, bit)
        self.checkpoints = Shelf(checkpoints, bit)
        self.claims: set[Claim] = set()

    def claim(self, hashes: list[int]) -> Claim:
        claim = Claim(hashes)
        if hashes and not self._confirms(claim):
            self.claims.add(claim)
        return claim

    def settle_claims(self) -> None:
        """Once the events have caught up with a claim, they alone say when its blocks are gone."""
        self.claims = {claim for claim in self.claims if not self._confirms(claim)}

    def replace(self, blocks: Iterable[int] = (), checkpoints: Iterable[int] = ()) -> None:
        self.blocks.replace(blocks)
        self.checkpoints.replace(checkpoints)

    def hit(self, hashes: list[int], stored: int, usable: int) -> Hit:
        """Adds the claims to what the events have shown, which is given in blocks."""
        expected = usable
        for claim in self.claims:
            # One that is not computed yet counts only if it reaches further than the others.
            shared = _shared_blocks(claim.hashes, hashes, usable if claim.computed else expected)
            reach = 0 if self.recurrent and shared < len(claim.hashes) else shared
            expected = max(expected, reach)
            if claim.computed:
                stored, usable = max(stored, shared), max(usable, reach)
        size = self.block_size
        return Hit(usable * size, expected * size, stored * size)

    def _confirms(self, claim: Claim) -> bool:
        last = claim.hashes[-1]
        return last in self.blocks.hashes and (
            not self.recurrent or last in self.checkpoints.hashes
        )


class PrefixIndex:
    def __init__(self) -> None:
        self._blocks: Holders = {}
        self._checkpoints: Holders = {}
        self._bits_in_use = 0

    def __len__(self) -> int:
        return len(self._blocks) + len(self._checkpoints)

    def open(self, block_size: int, recurrent: bool) -> IndexedCache:
        bit = ~self._bits_in_use & (self._bits_in_use + 1)  # the lowest free one
        self._bits_in_use |= bit
        return IndexedCache(self._blocks, self._checkpoints, bit, block_size, recurrent)

    def close(self, cache: IndexedCache) -> None:
        """Nothing may be added to it afterwards, as its bit goes to the next worker."""
        cache.replace()
        self._bits_in_use &= ~cache.bit

    def look_up(self, prompt: BlockHashes, caches: list[IndexedCache]) -> list[Hit]:
        sizes = {cache.block_size for cache in caches}
        chains = {size: prompt.reusable(size) for size in sizes}
        stored: dict[int, int] = {}
        restorable: dict[int, int] = {}
        for size, hashes in chains.items():
            runs = self._runs(hashes, sum(c.bit for c in caches if c.block_size == size))
            stored |= _deepest(runs)
            if self._checkpoints:
                ends = (self._checkpoints.get(block, 0) for block in hashes)
                restorable |= _deepest([run & end for run, end in zip(runs, ends, strict=False)])
        return [
            cache.hit(
                chains[cache.block_size],
                stored.get(cache.bit, 0),
                (restorable if cache.recurrent else stored).get(cache.bit, 0),
            )
            for cache in caches
        ]

    def _runs(self, hashes: list[int], holders: int) -> list[int]:
        """For each block, who has it and all those before it."""
        runs = []
        for block in hashes:
            if not (holders := holders & self._blocks.get(block, 0)):
                break
            runs.append(holders)
        return runs


def _deepest(holders_by_block: list[int]) -> dict[int, int]:
    """For each bit, the number of blocks up to the last that has it."""
    depths, seen = {}, 0
    for depth in range(len(holders_by_block), 0, -1):
        if new := holders_by_block[depth - 1] & ~seen:
            depths.update(dict.fromkeys(_bits(new), depth))
            seen |= new
    return depths


def _bits(mask: int) -> Iterator[int]:
    while mask:
        yield (bit := mask & -mask)
        mask ^= bit


def _shared_blocks(one: list[int], other: list[int], beyond: int) -> int:
    """The length of their common start, or 0 if that is no more than `beyond`."""
    length = min(len(one), len(other))
    if length <= beyond or one[beyond] != other[beyond]:
        return 0
    return bisect_left(range(length), True, beyond, key=lambda at: one[at] != other[at])
