import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.common.cache.layout import KvLayout, Span, blocks_covering
from splitserve.common.transfer.planner import Placement, plan_reads

EMPTY = -1


def spans(limit):
    return st.builds(lambda a, n: Span(a, a + n), st.integers(0, limit), st.integers(1, limit))


def layouts():
    sizes = st.sampled_from([1, 3, 4, 4, 8])
    return st.builds(KvLayout, spans(3), spans(3), sizes, st.just(2), st.just("float32"))


def place(data, layout, tokens):
    covered = blocks_covering(tokens, layout.block_size)
    blocks = list(range(covered.stop - covered.start + 2))
    if data.draw(st.booleans()):
        blocks = data.draw(st.permutations(blocks))
    return Placement(layout, blocks[:-2])


def labelled_pool(placement, tokens, heads, layers):
    """Each element of those heads, layers and tokens says where in the model it belongs."""
    layout = placement.layout
    pool = np.full((len(placement.blocks) + 2, *layout.block_shape), EMPTY, np.int32)
    for token in range(tokens.start, tokens.stop):
        block = placement.blocks[token // layout.block_size - tokens.start // layout.block_size]
        for head in range(heads.start, heads.stop):
            for layer in range(layers.start, layers.stop):
                page = pool[block, head - layout.heads.start, layer - layout.layers.start]
                label = ((token * 10 + head) * 10 + layer) * 10
                page[:, token % layout.block_size] = label + np.arange(4).reshape(2, 2)
    return pool


@settings(max_examples=500)
@given(data=st.data(), source_layout=layouts(), target_layout=layouts(), tokens=spans(20))
def test_a_plan_puts_every_shared_element_in_its_place_once(
    data, source_layout, target_layout, tokens
):
    source, target = place(data, source_layout, tokens), place(data, target_layout, tokens)
    source_pool = labelled_pool(source, tokens, source_layout.heads, source_layout.layers)
    shared = source_layout.heads & target_layout.heads, source_layout.layers & target_layout.layers
    expected = labelled_pool(target, tokens, *shared)

    plan = plan_reads(source, target, tokens)
    pool, writes = np.full(expected.size, EMPTY, np.int32), np.zeros(expected.size, int)
    for start, to, length in zip(
        plan.source // 4, plan.target // 4, plan.lengths // 4, strict=True
    ):
        pool[to : to + length] = source_pool.ravel()[start : start + length]
        writes[to : to + length] += 1

    assert np.array_equal(pool.reshape(expected.shape), expected)
    assert writes.max() <= 1
    writes = writes.reshape(expected.shape)
    assert not np.delete(writes, target.blocks, axis=0).any()
    assert not writes[target.blocks[0], :, :, :, : tokens.start % target_layout.block_size].any()


def test_between_equal_layouts_a_run_of_blocks_is_one_read():
    layout = KvLayout(Span(0, 30), Span(0, 3), 16, 64, "bfloat16")
    source, target = Placement(layout, [4, 5, 6, 9]), Placement(layout, [0, 1, 2, 3])
    plan = plan_reads(source, target, Span(32, 85))
    in_blocks = np.array([plan.source, plan.target, plan.lengths]).T / layout.block_bytes
    assert in_blocks.tolist() == [[4, 0, 3], [9, 3, 1]]
