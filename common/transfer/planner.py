"""Plans the reads that bring a token range into one rank's pool. A pure function of layouts.

Only whole pages are read. Where the two sides' pages are alike, they land in their place.
Otherwise they land in a staging buffer, in the source's block size and dtype, and a kernel
scatters and converts them from there.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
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
    """Byte ranges to copy, as offsets at the two ends."""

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
    rounds: list[Round] = []
    for blocks, staging in _tiles(staged, alike, staging_bytes) if staged else ():
        turn = len(rounds) + whole.start + target_rank
        landing = range(len(blocks))
        reads = _reads(sources, source_blocks[blocks.within(whole)], staging, landing, turn)
        rounds.append(Round(list(reads), blocks * size & tokens, staging))
    if direct := Span(staged.stop, whole.stop):
        part, turn = direct.within(whole), direct.start + target_rank
        reads = _reads(sources, source_blocks[part], target, target_blocks[part], turn)
        rounds.append(Round(list(reads), direct * size & tokens, None))
    return rounds


def check_readable(sources: Sequence[PoolLayout], target: PoolLayout) -> None:
    formats = {(source.block_size, source.dtype) for source in sources}
    if len(formats) != 1 or not all(size >= 1 and dtype in DTYPES for size, dtype in formats):
        raise HandoffError(f"cannot read pages of block size and dtype {sorted(formats)}")
    if any((source.planes, source.width) != (target.planes, target.width) for source in sources):
        raise HandoffError(f"cannot read {sources[0]} into {target}")


def _tiles(blocks: Span, layout: PoolLayout, budget: int) -> Iterator[tuple[Span, PoolLayout]]:
    """Parts that fit a staging buffer: whole blocks if they do, else heads, else layers."""
    fit = budget // layout.layer_bytes
    if not fit:
        raise HandoffError(f"blocks of {layout.block_size} tokens do not fit a staging buffer")
    pieces = []
    for axis in (layout.layers, layout.heads, blocks):
        pieces.append(axis.pieces(fit))
        fit //= len(pieces[-1][0])
    for part, heads, layers in itertools.product(*reversed(pieces)):
        yield part, replace(layout, heads=heads, layers=layers)


def _reads(
    sources: Sequence[PoolLayout],
    source_blocks: Sequence[int],
    landing: PoolLayout,
    landing_blocks: Sequence[int],
    turn: int,
) -> Iterator[Read]:
    """Replicas share the blocks out. `turn` varies who gets the odd ones."""
    for heads in _cut(landing.heads, (source.heads for source in sources)):
        for layers in _cut(landing.layers, (source.layers for source in sources)):
            holders = [
                rank
                for rank, source in enumerate(sources)
                if heads.start in source.heads and layers.start in source.layers
            ]
            if not holders:
                raise HandoffError(f"no source rank holds heads {heads} of layers {layers}")
            for index, part in enumerate(Span(0, len(source_blocks)).split(len(holders))):
                if not part:
                    break
                rank = holders[(index + turn) % len(holders)]
                origins = source_blocks[part.start : part.stop]
                ends = landing_blocks[part.start : part.stop]
                ranges = _merge_neighbours(
                    _offsets(sources[rank], origins, heads, layers),
                    _offsets(landing, ends, heads, layers),
                    len(layers) * landing.layer_bytes,
                )
                yield Read(rank, heads, layers, origins, ends, ranges)


def _cut(whole: Span, by: Iterable[Span]) -> list[Span]:
    """Into parts that each of the other spans holds entirely or not at all."""
    inner = {edge for span in by for edge in (span.start, span.stop) if edge in whole}
    edges = sorted(inner | {whole.start, whole.stop})
    return list(map(Span, edges, edges[1:]))


def _offsets(layout: PoolLayout, blocks: Sequence[int], heads: Span, layers: Span) -> Offsets:
    """Where the layers begin, for each block and head."""
    head = np.arange(heads.start, heads.stop) - layout.heads.start
    in_block = (head * len(layout.layers) + layers.start - layout.layers.start) * layout.layer_bytes
    return np.add.outer(np.array(blocks, np.int64) * layout.block_bytes, in_block).ravel()


def _merge_neighbours(source: Offsets, target: Offsets, length: int) -> Ranges:
    continues = (np.diff(source) == length) & (np.diff(target) == length)
    edges = np.flatnonzero(np.concatenate([[True], ~continues, [True]]))
    return Ranges(source[edges[:-1]], target[edges[:-1]], np.diff(edges) * length)
