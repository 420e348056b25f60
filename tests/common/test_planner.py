"""Plans are run on labelled pools, and compared with gathering the model's KV and splitting it."""

import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.common.base.errors import HandoffError
from splitserve.common.base.spans import Span
from splitserve.common.cache.extent import Extent
from splitserve.common.cache.layout import PoolLayout, blocks_covering, cache_layout, pools_of
from splitserve.common.spec.model import AttentionSpec, LayerSpec, MambaSpec
from splitserve.common.spec.registry import read_spec
from splitserve.common.spec.topology import Topology
from splitserve.common.transfer.pairing import PoolPairing
from splitserve.common.transfer.planner import plan_pull

EMPTY = -1
WIDTH = 2
SPARE_BLOCKS = 2
BLOCK_SIZES = st.integers(1, 256) | st.sampled_from([1, 2, 16, 24, 64])


def model(layers, kv_heads, group, head_dim=WIDTH):
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "head_dim": head_dim}
    heads = {"num_attention_heads": kv_heads * group, "num_key_value_heads": kv_heads}
    return read_spec({"model_type": "llama", "num_hidden_layers": layers} | sizes | heads)


def layouts(spec, tp, pp, block_size, dtype="float32"):
    return [
        pools_of(cache_layout(spec, part, block_size, dtype))["kv"]
        for part in Topology(tp, pp).partitions
    ]


class Pool:
    """float32 pages, whose bits are used as int32 labels."""

    def __init__(self, layout, blocks):
        self.layout, self.blocks = layout, np.array(blocks)
        shape = (
            len(layout.heads),
            len(layout.layers),
            layout.planes,
            layout.block_size,
            layout.width,
        )
        self.array = np.full((len(blocks) + SPARE_BLOCKS, *shape), EMPTY, np.int32)

    def place(self, tokens, start, heads, layers):
        """The index of [tokens, heads, layers, planes, width], if the first block holds `start`."""
        size, at = self.layout.block_size, np.arange(tokens.start, tokens.stop)
        blocks = self.blocks[at // size - start // size]
        own = heads.within(self.layout.heads), layers.within(self.layout.layers)
        return blocks, *own, slice(None), at % size

    def whole(self, tokens):
        return self.place(tokens, tokens.start, self.layout.heads, self.layout.layers)


def part_of(kv, layout):
    return kv[:, layout.heads.start : layout.heads.stop, layout.layers.start : layout.layers.stop]


def run(rounds, sources, target, tokens):
    """Returns how often each element of each source was read."""
    counts = [np.zeros(source.array.size, int) for source in sources]
    for round_ in rounds:
        landing = target
        if round_.staging:
            covered = blocks_covering(round_.tokens, round_.staging.block_size)
            landing = Pool(round_.staging, range(covered.stop - covered.start))
        for read in round_.reads:
            ranges, flat = read.ranges, sources[read.rank].array.reshape(-1)
            for start, to, size in zip(
                ranges.source // 4, ranges.target // 4, ranges.lengths // 4, strict=True
            ):
                landing.array.reshape(-1)[to : to + size] = flat[start : start + size]
                counts[read.rank][start : start + size] += 1
            follows = [np.diff(at) == ranges.lengths[:-1] for at in (ranges.source, ranges.target)]
            assert not (follows[0] & follows[1]).any(), "neighbours were not merged"
        if staging := round_.staging:
            place = target.place(round_.tokens, tokens.start, staging.heads, staging.layers)
            target.array[place] = landing.array[landing.whole(round_.tokens)]
    return [c.reshape(source.array.shape) for c, source in zip(counts, sources, strict=True)]


@st.composite
def handoffs(draw):
    layers, kv_heads, group = (
        draw(st.integers(1, 7)),
        draw(st.integers(1, 9)),
        draw(st.integers(1, 4)),
    )
    spec, sides, sizes = model(layers, kv_heads, group), [], [draw(BLOCK_SIZES), draw(BLOCK_SIZES)]
    start, length = draw(st.integers(0, 300)), draw(st.integers(1, 2 * min(sizes) + 40))
    if draw(st.booleans()):  # so that pages land in place
        sizes[1], start = sizes[0], start - start % sizes[0] * draw(st.booleans())
    tokens = Span(start, start + length)
    for size in sizes:
        tp, pp = (
            draw(st.integers(1, min(8, kv_heads * group))),
            draw(st.integers(1, min(4, layers))),
        )
        covered = blocks_covering(tokens, size)
        blocks = list(range(covered.stop - covered.start + SPARE_BLOCKS))
        if draw(st.booleans()):
            draw(st.integers(0, 2**16).map(random.Random)).shuffle(blocks)
        sides.append(
            [Pool(layout, blocks[:-SPARE_BLOCKS]) for layout in layouts(spec, tp, pp, size)]
        )
    staging_bytes = sides[0][0].layout.layer_bytes * draw(st.sampled_from([3, 20, 1000]))
    return *sides, tokens, (len(tokens), kv_heads, layers, 2, WIDTH), staging_bytes


@settings(max_examples=100)
@given(handoffs())
def test_every_rank_gets_its_part_of_the_gathered_kv_and_reads_each_byte_once(handoff):
    sources, targets, tokens, shape, staging_bytes = handoff
    kv = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    for source in sources:
        source.array[source.whole(tokens)] = part_of(kv, source.layout)

    for rank, target in enumerate(targets):
        source_layouts, source_blocks = [s.layout for s in sources], sources[0].blocks.tolist()
        rounds = plan_pull(
            source_layouts,
            source_blocks,
            target.layout,
            target.blocks.tolist(),
            tokens,
            rank,
            staging_bytes,
        )
        counts = run(rounds, sources, target, tokens)

        expected = Pool(target.layout, target.blocks)
        expected.array[expected.whole(tokens)] = part_of(kv, target.layout)
        assert np.array_equal(target.array, expected.array)
        times_read = np.zeros(shape, int)
        for source, count in zip(sources, counts, strict=True):
            part_of(times_read, source.layout)[:] += count[source.whole(tokens)]
            assert not np.delete(count, source.blocks, axis=0).any()
        assert (part_of(times_read, target.layout) == 1).all()
        assert times_read.sum() == part_of(kv, target.layout).size
        for round_ in rounds:
            if round_.staging:
                assert sum(read.ranges.total_bytes for read in round_.reads) <= staging_bytes


MIXERS = st.builds(
    AttentionSpec,
    st.just(4),
    kv_heads=st.sampled_from([1, 2, 4]),
    head_dim=st.integers(1, 3),
    rope=st.none(),
    window=st.sampled_from([None, 6, 20]),
) | st.just(MambaSpec(heads=4, groups=2, head_dim=2, state_size=3, taps=3))


def ranks_of(mixers, tp=1, pp=1, block_size=4, dtype="float32"):
    spec = replace(model(1, 1, 1), layers=tuple(LayerSpec(mixer, None) for mixer in mixers))
    return [cache_layout(spec, part, block_size, dtype) for part in Topology(tp, pp).partitions]


def extents_of(layout, tokens, rng):
    """What each group keeps of a prompt that ends with those tokens, in shuffled blocks."""
    extents = []
    for group in layout:
        retention = group.retention
        kept = tokens & retention.needed(tokens.stop) if retention.paged else Span(0, 2)
        covered = blocks_covering(kept, group.block_size)
        count = covered.stop - covered.start
        extents.append(Extent(kept, rng.sample(range(count + SPARE_BLOCKS), count)))
    return extents


@settings(max_examples=150)
@given(st.lists(MIXERS, min_size=1, max_size=6), st.data())
def test_every_pool_of_every_group_gets_its_part_and_the_bytes_are_counted(mixers, data):
    side = st.tuples(st.integers(1, 4), st.integers(1, len(mixers)), st.sampled_from([1, 4, 7]))
    owner, reader = (ranks_of(mixers, *data.draw(side)) for _ in range(2))
    start, rng = data.draw(st.integers(0, 30)), random.Random(0)
    tokens = Span(start, start + data.draw(st.integers(1, 40)))
    offered, reserved = (extents_of(ranks[0], tokens, rng) for ranks in (owner, reader))

    pairing = PoolPairing(list(map(pools_of, owner)), reader, with_deferred=True)
    mappings = pairing.mappings(pairing.accept(offered), reserved)

    [whole], moved = ranks_of(mixers), 0
    groups = {name: index for index, group in enumerate(whole) for name in group.pools}
    assert sorted(mapping.pool for mapping in mappings) == sorted(groups)
    for mapping in mappings:
        name, pool = mapping.pool, pools_of(whole)[mapping.pool]
        theirs, ours = offered[groups[name]], reserved[groups[name]]
        shape = len(ours.tokens), len(pool.heads), len(pool.layers), pool.planes, pool.width
        state = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
        sources = [Pool(pools_of(rank)[name], theirs.blocks) for rank in owner]
        for source in sources:
            source.array[source.whole(theirs.tokens)] = part_of(state, source.layout)
        for rank in reader:
            target, expected = (Pool(pools_of(rank)[name], ours.blocks) for _ in range(2))
            rounds = plan_pull(
                [source.layout for source in sources],
                mapping.source_blocks,
                target.layout,
                mapping.target_blocks,
                mapping.tokens,
            )
            moved += 4 * sum(count.sum() for count in run(rounds, sources, target, mapping.tokens))
            expected.array[expected.whole(ours.tokens)] = part_of(state, target.layout)
            assert np.array_equal(target.array, expected.array)
    assert pairing.total_bytes(mappings) == moved


FULL_AND_WINDOW = [AttentionSpec(4, 2, 2, None), AttentionSpec(4, 2, 2, None, window=6)]


def test_a_reader_takes_the_part_of_an_offer_that_it_has_blocks_for():
    pairing = PoolPairing([pools_of(*ranks_of(FULL_AND_WINDOW))], ranks_of(FULL_AND_WINDOW), True)
    offered = [Extent(Span(0, 12), [7, 8, 9])] * 2
    [mapping] = pairing.mappings(offered, [Extent(), Extent(Span(6, 12), [1, 2])])
    assert (mapping.source_blocks, mapping.target_blocks) == ([8, 9], [1, 2])


@pytest.mark.parametrize("with_deferred", [False, True])
def test_deferred_pools_come_only_from_the_same_drafter_and_never_make_pages_lossy(with_deferred):
    [[group]], [narrow] = (ranks_of(FULL_AND_WINDOW[:1], dtype=d) for d in ("float32", "int8"))
    ours = replace(group, pools=group.pools | {"draft": group.pools["kv"]}, deferred={"draft"})
    theirs = group.pools | {"draft": pools_of(narrow)["kv"]}
    pairing = PoolPairing([theirs], [[ours]], with_deferred)
    offered = pairing.accept([Extent(Span(0, 4), [0], watermark=3)])
    pools = [mapping.pool for mapping in pairing.mappings(offered, offered)]
    assert (pools, offered[0].watermark) == ((["kv", "draft"], 3) if with_deferred else (["kv"], 0))
    assert pairing.is_exact
    assert not PoolPairing([pools_of(narrow)], [[group]], with_deferred).is_exact


@pytest.mark.parametrize(
    ("mixers", "offered", "reason"),
    [
        (FULL_AND_WINDOW[:1], [], "no pool"),
        (FULL_AND_WINDOW, [Extent()], "1 cache groups"),
        (FULL_AND_WINDOW, [Extent(), Extent(Span(3, 5), [0])], "1 blocks"),
    ],
)
def test_an_owner_that_lacks_a_pool_a_group_or_a_block_is_refused(mixers, offered, reason):
    sources = [pools_of(*ranks_of(mixers))]
    with pytest.raises(HandoffError, match=reason):
        PoolPairing(sources, ranks_of(FULL_AND_WINDOW), True).accept(offered)


@given(st.integers(1, 9), st.integers(1, 8), st.data())
def test_columns_share_out_the_query_heads_and_hold_the_kv_heads_those_need(groups, size, data):
    heads = groups * size
    tp = data.draw(st.integers(1, heads))
    cuts = [part.heads(heads, groups) for part in Topology(tp).partitions]
    assert [head for queries, _ in cuts for head in queries.span] == list(range(heads))
    for queries, kv in cuts:
        assert len(queries) % len(kv) == 0
        assert list(kv.span) == sorted({head // size for head in queries.span})


@given(st.integers(1, 8), st.integers(8, 9000))
def test_columns_share_out_a_width_and_none_is_left_empty(tp, width):
    shares = [part.share(width).span for part in Topology(tp).partitions]
    assert [index for share in shares for index in share] == list(range(width))
    assert min(map(len, shares)) >= width / tp / 2


def test_between_equal_layouts_a_run_of_blocks_is_one_read():
    layout = PoolLayout(Span(0, 30), Span(0, 3), 16, 64, "bfloat16")
    [round_] = plan_pull([layout], [4, 5, 6, 9], layout, [0, 1, 2, 3], Span(32, 85))
    [ranges] = [read.ranges for read in round_.reads]
    in_blocks = np.array([ranges.source, ranges.target, ranges.lengths]).T / layout.block_bytes
    assert (round_.staging, in_blocks.tolist()) == (None, [[4, 0, 3], [9, 3, 1]])


def test_a_range_that_starts_inside_a_block_stages_that_block_alone():
    layout = PoolLayout(Span(0, 30), Span(0, 3), 16, 64, "bfloat16")
    rounds = plan_pull([layout], range(4), layout, range(4), Span(37, 85))
    parts = [(round_.tokens, round_.staging is not None) for round_ in rounds]
    assert parts == [(Span(37, 48), True), (Span(48, 85), False)]


@pytest.mark.parametrize(("blocks", "dtype"), [(64, "float32"), (1, "float32"), (64, "int8")])
def test_replicas_share_the_load(blocks, dtype):
    spec, served = model(layers=2, kv_heads=1, group=8), [0] * 4
    sources = layouts(spec, 4, 1, 16)
    for rank, target in enumerate(layouts(spec, 4, 1, 16, dtype)):
        ids, tokens = range(blocks), Span(0, 16 * blocks)
        for round_ in plan_pull(sources, ids, target, ids, tokens, rank):
            for read in round_.reads:
                served[read.rank] += read.ranges.total_bytes
    assert served == [blocks * sources[0].block_bytes] * 4


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"heads": Span(0, 1)}, "no source rank holds"),
        ({"width": 4}, "cannot read"),
        ({"dtype": "int3"}, "int3"),
        ({"block_size": 0}, "block size"),
        ({"block_size": 2**30}, "staging buffer"),
    ],
)
def test_a_source_that_cannot_fill_the_target_is_refused(change, reason):
    [target] = layouts(model(2, 2, 1), 1, 1, 16)
    with pytest.raises(HandoffError, match=reason):
        plan_pull([replace(target, **change)], [0], target, [0], Span(0, 5))
