"""Plans the reads that bring a token range into one rank's pool. A pure function of layouts.

Only whole pages are read. Where the two sides' pages are alike, they land in their place.
Otherwise they land in a staging buffer, in the source's block size and dtype, and a kernel
scatters and converts them from there.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from splitserve.common.base.dtypes import DTYPES
from splitserve.common.base.errors import HandoffError
from splitserve.common.base.spans import Span
from splitserve.common.cache.layout import STAGING_BYTES, PoolLayout, blocks_for

Offsets = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Ranges:
    """Byte ranges to copy, as offsets at the two ends. Reads may share these arrays."""

    source: Offsets
    target: Offsets
    lengths: Offsets

    @property
    def total_bytes(self) -> int:
        return int(self.lengths.sum())


@dataclass(frozen=True, slots=True)
class Read:
    """All the pages of some blocks, heads and layers of one source rank."""

    rank: int
    heads: Span
    layers: Span
    source_blocks: Sequence[int]
    landing_blocks: Sequence[int]
    ranges: Ranges


@dataclass(frozen=True, slots=True)
class Round:
    """Reads that may run side by side."""

    reads: list[Read]
    tokens: Span
    staging: PoolLayout | None  # None if they land in the target itself


def plan_pull(
    sources: Sequence[PoolLayout],
    source_blocks: Sequence[int],
    target: PoolLayout,
    target_blocks: Sequence[int],
    tokens: Span,
    target_rank: int = 0,
    staging_bytes: int = STAGING_BYTES,
) -> list[Round]:
    """Each list of blocks covers `tokens`, from the block that holds its start."""
    if not target.block_bytes:
        return []
    check_readable(sources, target)
    size, dtype = sources[0].block_size, sources[0].dtype
    alike = replace(target, block_size=size, dtype=dtype)
    whole = Span(tokens.start // size, blocks_for(tokens.stop, size))
    # A page that the range enters midway must not overwrite the positions before it.
    staged = Span(whole.start, blocks_for(tokens.start, size) if alike == target else whole.stop)
    origins = _BlockTable(source_blocks)
    rounds: list[Round] = []
    if staged:
        parts, stagings = _tiles(staged, alike, staging_bytes)
        buffer = _BlockTable(range(len(parts[0])))
        tiles = [(one, _cells(sources, origins, one, buffer)) for one in stagings]
        for blocks, (staging, cells) in itertools.product(parts, tiles):
            turn = len(rounds) + whole.start + target_rank
            reads = _reads(cells, blocks.start - whole.start, 0, len(blocks), turn)
            rounds.append(Round(reads, blocks * size & tokens, staging))
    if direct := Span(staged.stop, whole.stop):
        cells = _cells(sources, origins, target, _BlockTable(target_blocks))
        first, turn = direct.start - whole.start, direct.start + target_rank
        reads = _reads(cells, first, first, len(direct), turn)
        rounds.append(Round(reads, direct * size & tokens, None))
    return rounds


def check_readable(sources: Sequence[PoolLayout], target: PoolLayout) -> None:
    formats = {(source.block_size, source.dtype) for source in sources}
    if len(formats) != 1 or not all(size >= 1 and dtype in DTYPES for size, dtype in formats):
        raise HandoffError(f"cannot read pages of block size and dtype {sorted(formats)}")
    if len({(pool.planes, pool.width, pool.tokens_per_entry) for pool in (*sources, target)}) > 1:
        raise HandoffError(f"cannot read {sources[0]} into {target}")


def _tiles(blocks: Span, layout: PoolLayout, budget: int) -> tuple[list[Span], list[PoolLayout]]:
    """Parts that fit a staging buffer: whole blocks if they do, else heads, else layers."""
    fit = budget // layout.layer_bytes
    if not fit:
        raise HandoffError(f"blocks of {layout.block_size} tokens do not fit a staging buffer")
    pieces = []
    for axis in (layout.layers, layout.heads, blocks):
        pieces.append(axis.pieces(fit))
        fit //= len(pieces[-1][0])
    layers, heads, parts = pieces
    return parts, [replace(layout, heads=h, layers=n) for h, n in itertools.product(heads, layers)]


class _BlockTable:
    """Making an array of a long list costs more than the rest of a plan, so it is done once."""

    def __init__(self, ids: Sequence[int]) -> None:
        self.ids = ids
        self._array = np.fromiter(ids, np.int64, len(ids))
        self._offsets: dict[tuple[int, range], Offsets] = {}

    def offsets(self, layout: PoolLayout, heads: Span, layers: Span) -> Offsets:
        """Where the layers begin, for each block and head."""
        head_bytes = len(layout.layers) * layout.layer_bytes
        first = (heads.start - layout.heads.start) * head_bytes
        first += (layers.start - layout.layers.start) * layout.layer_bytes
        key = layout.block_bytes, range(first, first + len(heads) * head_bytes, head_bytes)
        if key not in self._offsets:
            self._offsets[key] = np.add.outer(self._array * key[0], np.array(key[1])).ravel()
        return self._offsets[key]


class _Route:
    """The ranges of some heads and layers from one layout to another, for any run of blocks."""

    def __init__(
        self,
        source: PoolLayout,
        origins: _BlockTable,
        landing: PoolLayout,
        ends: _BlockTable,
        heads: Span,
        layers: Span,
    ) -> None:
        self._length = len(layers) * landing.layer_bytes
        if source.layers == landing.layers == layers:  # then the heads are adjacent at both ends
            self._length *= len(heads)
            heads = Span(heads.start, heads.start + 1)
        self._per_block = len(heads)
        self._takes_whole_blocks = source.block_bytes == landing.block_bytes == self._length
        self._source = origins.offsets(source, heads, layers)
        self._target = ends.offsets(landing, heads, layers)
        self._lengths = np.full(len(self._target), self._length)

    def ranges(self, origin: int, end: int, blocks: int) -> Ranges:
        """From those places in the two block tables."""
        each = self._per_block
        source = self._source[origin * each : (origin + blocks) * each]
        target = self._target[end * each : (end + blocks) * each]
        if self._takes_whole_blocks and blocks > 1:
            return _merge_neighbours(source, target, self._length)
        return Ranges(source, target, self._lengths[: len(source)])


@dataclass(frozen=True, slots=True)
class _Cell:
    """Heads and layers that the same source ranks hold."""

    heads: Span
    layers: Span
    origins: Sequence[int]
    ends: Sequence[int]
    holders: list[tuple[int, _Route]]  # by rank


def _cells(
    sources: Sequence[PoolLayout], origins: _BlockTable, landing: PoolLayout, ends: _BlockTable
) -> list[_Cell]:
    cells = []
    for heads, layers in itertools.product(
        _cut(landing.heads, (source.heads for source in sources)),
        _cut(landing.layers, (source.layers for source in sources)),
    ):
        held = {
            rank: source
            for rank, source in enumerate(sources)
            if heads.start in source.heads and layers.start in source.layers
        }
        if not held:
            raise HandoffError(f"no source rank holds heads {heads} of layers {layers}")
        routes = {
            one: _Route(one, origins, landing, ends, heads, layers) for one in {*held.values()}
        }
        holders = [(rank, routes[source]) for rank, source in held.items()]
        cells.append(_Cell(heads, layers, origins.ids, ends.ids, holders))
    return cells


def _reads(cells: list[_Cell], origin: int, end: int, blocks: int, turn: int) -> list[Read]:
    """Replicas share the blocks out. `turn` varies who gets the odd ones."""
    reads = []
    for cell in cells:
        replicas, at, to = len(cell.holders), origin, end
        for index in range(min(replicas, blocks)):
            count = blocks // replicas + (index < blocks % replicas)
            rank, route = cell.holders[(index + turn) % replicas]
            ids = cell.origins[at : at + count], cell.ends[to : to + count]
            reads.append(Read(rank, cell.heads, cell.layers, *ids, route.ranges(at, to, count)))
            at, to = at + count, to + count
    return reads


def _cut(whole: Span, by: Iterable[Span]) -> list[Span]:
    """Into parts that each of the other spans holds entirely or not at all."""
    inner = {edge for span in by for edge in (span.start, span.stop) if edge in whole}
    edges = sorted(inner | {whole.start, whole.stop})
    return list(map(Span, edges, edges[1:]))


def _merge_neighbours(source: Offsets, target: Offsets, length: int) -> Ranges:
    continues = (np.diff(source) == length) & (np.diff(target) == length)
    edges = np.flatnonzero(np.concatenate([[True], ~continues, [True]]))
    return Ranges(source[edges[:-1]], target[edges[:-1]], np.diff(edges) * length)
