"""Plans the reads that copy a token range from one pool to another. A pure function of layouts."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from splitserve.common.cache.layout import KvLayout, Span, blocks_for

Offsets = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Placement:
    """Where a token range lies: the blocks that cover it, from the one that holds its start."""

    layout: KvLayout
    blocks: list[int]


@dataclass(frozen=True, slots=True)
class Plan:
    """Byte ranges, as offsets into the two pools."""

    source: Offsets
    target: Offsets
    lengths: Offsets

    @property
    def total_bytes(self) -> int:
        return int(self.lengths.sum())


def plan_reads(source: Placement, target: Placement, tokens: Span) -> Plan:
    """Covers the layers and heads that both pools hold. Their dtypes and head sizes are equal.

    A last, partial block is read to its end if that makes it one piece.
    """
    sizes = source.layout.block_size, target.layout.block_size
    heads = source.layout.heads & target.layout.heads
    layers = source.layout.layers & target.layout.layers
    stop = blocks_for(tokens.stop, sizes[0]) * sizes[0] if sizes[0] == sizes[1] else tokens.stop

    # Runs of tokens that stay within one block on both sides.
    edges = [np.arange(blocks_for(tokens.start, size) * size, stop, size) for size in sizes]
    starts = np.unique(np.concatenate([[tokens.start], *edges]))
    counts = np.diff(starts, append=stop)

    # Where a run fills its pages on both sides, a head's pages are one piece.
    whole_pages = sizes[0] == sizes[1] and tokens.start % sizes[0] == 0
    pages_per_piece = 2 * len(layers) if whole_pages else 1
    pages = np.arange(0, 2 * len(layers), max(pages_per_piece, 1))

    def offsets(side: Placement) -> Offsets:  # [runs, heads, pages]
        layout = side.layout
        blocks = np.array(side.blocks, np.int64)
        block = blocks[starts // layout.block_size - tokens.start // layout.block_size]
        head = np.arange(heads.start, heads.stop) - layout.heads.start
        page = pages + 2 * (layers.start - layout.layers.start)
        run_offset = block * layout.block_bytes + starts % layout.block_size * layout.token_bytes
        page_index = head[:, None] * 2 * len(layout.layers) + page
        placed: Offsets = run_offset[:, None, None] + page_index * layout.page_bytes
        return placed.ravel()

    lengths = np.repeat(
        counts * source.layout.token_bytes * pages_per_piece, len(heads) * len(pages)
    )
    return _merge_neighbours(Plan(offsets(source), offsets(target), lengths))


def _merge_neighbours(plan: Plan) -> Plan:
    if not len(plan.lengths):
        return plan
    order = np.argsort(plan.source, kind="stable")
    source, target, lengths = plan.source[order], plan.target[order], plan.lengths[order]
    continues = (np.diff(source) == lengths[:-1]) & (np.diff(target) == lengths[:-1])
    firsts = np.flatnonzero(np.concatenate([[True], ~continues]))
    return Plan(source[firsts], target[firsts], np.add.reduceat(lengths, firsts))
