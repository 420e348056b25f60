"""Which worker has which blocks, in each cache group.

A block's hash stands for the whole prefix that it ends, so there is no tree: a table from hashes to
holders, with a bit for each worker, finds every worker's hit in one pass over a prompt. A hit is
the longest prefix that every group can serve. Group 0 retains all tokens.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import and_

from splitserve.common.spec.retention import Retention
from splitserve.router.routing.hashes import BlockHashes
from splitserve.router.routing.types import Hit

Holders = dict[int, int]


class GroupBlocks:
    """One worker's hashes in one cache group, entered in a table that it shares with the others."""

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
    """A prefix that a worker should be able to go on from, before any event says so."""

    hashes: list[int]
    only_whole: bool  # some group will lack what it takes to go on from a part of it
    computed: bool = False


class IndexedCache:
    def __init__(
        self, tables: list[Holders], bit: int, block_size: int, retentions: Sequence[Retention]
    ) -> None:
        self.bit = bit
        self.block_size = block_size
        self.retentions = retentions
        # How many of a prefix's last blocks each group needs, if not all and always as many.
        self.lookbacks = tuple(
            r if r.is_chunked else r.lookback and -(-r.lookback // block_size) for r in retentions
        )
        self.groups = [GroupBlocks(table, bit) for table in tables]
        self.claims: set[Claim] = set()

    def claim(self, hashes: list[int], is_received: bool) -> Claim:
        """A state stands at one position, and a handoff brings only the last window."""
        length = len(hashes) * self.block_size
        gaps = (not r.paged or (is_received and r.needed(length).start) for r in self.retentions)
        claim = Claim(hashes, any(gaps))
        if hashes and not self._confirms(claim):
            self.claims.add(claim)
        return claim

    def settle_claims(self) -> None:
        """Once the events have caught up with a claim, they alone say when its blocks are gone."""
        self.claims = {claim for claim in self.claims if not self._confirms(claim)}

    def replace(self, hashes_by_group: Sequence[Iterable[int]] = ()) -> None:
        for number, group in enumerate(self.groups):
            group.replace(hashes_by_group[number] if number < len(hashes_by_group) else ())

    def hit(self, hashes: list[int], stored: int, usable: int) -> Hit:
        """Adds the claims to what the events have shown, which is given in blocks."""
        expected = usable
        for claim in self.claims:
            # One that is not computed yet counts only if it reaches further than the others.
            shared = _shared_blocks(claim.hashes, hashes, usable if claim.computed else expected)
            reach = 0 if claim.only_whole and shared < len(claim.hashes) else shared
            expected = max(expected, reach)
            if claim.computed:
                stored, usable = max(stored, shared), max(usable, reach)
        size = self.block_size
        return Hit(usable * size, expected * size, stored * size)

    def _confirms(self, claim: Claim) -> bool:
        return all(claim.hashes[-1] in group.hashes for group in self.groups)


class PrefixIndex:
    def __init__(self) -> None:
        self._tables = defaultdict[int, Holders](dict)  # by group
        self._bits_in_use = 0

    def __len__(self) -> int:
        return sum(map(len, self._tables.values()))

    def open(self, block_size: int, retentions: Sequence[Retention]) -> IndexedCache:
        bit = ~self._bits_in_use & (self._bits_in_use + 1)  # the lowest free one
        self._bits_in_use |= bit
        tables = [self._tables[group] for group in range(len(retentions))]
        return IndexedCache(tables, bit, block_size, retentions)

    def close(self, cache: IndexedCache) -> None:
        """Nothing may be added to it afterwards, as its bit goes to the next worker."""
        cache.replace()
        self._bits_in_use &= ~cache.bit

    def look_up(self, prompt: BlockHashes, caches: list[IndexedCache]) -> list[Hit]:
        alike = defaultdict[tuple[int, tuple[Retention | int | None, ...]], int](int)
        for cache in caches:
            alike[cache.block_size, cache.lookbacks] |= cache.bit
        chains = {size: prompt.reusable(size) for size, _ in alike}
        stored: dict[int, int] = {}
        usable: dict[int, int] = {}
        for (size, lookbacks), bits in alike.items():
            able = _runs(self._tables[0], chains[size], bits)
            stored |= (depths := _deepest(able))
            for group, lookback in enumerate(lookbacks[1:], 1):
                holders = [self._tables[group].get(block, 0) for block in chains[size][: len(able)]]
                if isinstance(lookback, Retention):
                    holders = _chunks(holders, lookback, size)
                else:
                    holders = _windows(holders, lookback)
                able = list(map(and_, able, holders))
            usable |= _deepest(able) if lookbacks[1:] else depths
        return [
            c.hit(chains[c.block_size], stored.get(c.bit, 0), usable.get(c.bit, 0)) for c in caches
        ]


def _runs(table: Holders, hashes: list[int], holders: int) -> list[int]:
    """For each block, who has it and all those before it."""
    runs = []
    for block in hashes:
        if not (holders := holders & table.get(block, 0)):
            break
        runs.append(holders)
    return runs


def _chunks(holders: list[int], retention: Retention, block_size: int) -> list[int]:
    """For each block, who has those from its chunk's start to it. -1 stands for everyone."""
    runs, run, start = [], -1, 0
    for index, own in enumerate(holders):
        first = retention.needed((index + 1) * block_size).start // block_size
        run, start = (-1 if first > index else run & own if first == start else own), first
        runs.append(run)
    return runs


def _windows(holders: list[int], lookback: int | None) -> list[int]:
    """For each block, who has the `lookback` that end with it. Each pass doubles the width."""
    width = 1
    while (step := min(width, (lookback or len(holders)) - width, len(holders) - width)) > 0:
        holders[step:] = map(and_, holders[step:], holders)
        width += step
    return holders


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
