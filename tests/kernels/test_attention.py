import itertools

import pytest
import torch
from torch.testing import assert_close

from splitserve.kernels.backends import load_ops
from splitserve.kernels.host_memory import map_bytes
from splitserve.kernels.ops import AppendOptions, AttentionOptions, Batch, HeadNorms, Pages
from splitserve.kernels.reference import TorchOps
from tests.kernels.operands import (
    ATTENTION_OPTIONS,
    DTYPES,
    Cache,
    attention_options,
    int32,
    rotations,
    strided,
)

reference = TorchOps()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("head_dim", "rotates"), [(2, True), (22, True), (64, True), (7, False)])
def test_rope_append_stores_the_same_bytes_as_the_reference(ops, dtype, head_dim, rotates):
    cache = Cache([9, 30], kv_heads=2, head_dim=head_dim, block_size=7, dtype=dtype)
    batch, twin = cache.batch([(0, 8, 9), (1, 3, 30)]), cache.twin()
    batch.slots[5] = -1
    qkv, table = (
        torch.randn(28, 700)[:, : 10 * head_dim],
        rotations(30, head_dim) if rotates else None,
    )
    expected = reference.rope_append(qkv, twin.pages, batch, table, None)
    assert torch.equal(ops.rope_append(qkv, cache.pages, batch, table, None), expected)
    assert torch.equal(cache.memory, twin.memory)


def test_rope_append_norms_each_head_as_the_reference_does(ops):
    cache = Cache([9, 30], kv_heads=2, head_dim=20, block_size=7, dtype=torch.float32)
    batch, twin = cache.batch([(0, 8, 9), (1, 3, 30)]), cache.twin()
    qkv, table = torch.randn(28, 230)[:, :200], rotations(30, 20)
    norms = HeadNorms(torch.randn(20), torch.randn(20), 1e-3)
    expected = reference.rope_append(qkv, twin.pages, batch, table, norms)
    assert_close(ops.rope_append(qkv, cache.pages, batch, table, norms), expected)
    assert_close(cache.pages.data, twin.pages.data, equal_nan=True)


@pytest.mark.parametrize(
    ("parts", "pairs", "distance"), [("qkv", 3, None), ("qk", 3, 10), ("qkv", 10, 1), ("q", 4, 1)]
)
def test_rope_append_takes_each_option_as_the_reference_does(ops, parts, pairs, distance):
    cache = Cache([9, 30], kv_heads=2, head_dim=20, block_size=7, dtype=torch.float32)
    batch, twin = cache.batch([(0, 8, 9), (1, 3, 30)]), cache.twin()
    qkv, table = strided(28, (4 + 2 * len(parts)) * 20), rotations(30, 2 * pairs)
    norms = HeadNorms(torch.randn(20), torch.randn(20), 1e-3, value=torch.randn(20))
    options = AppendOptions(parts, distance, query_scales=torch.randn(30))
    expected = reference.rope_append(qkv, twin.pages, batch, table, norms, options)
    assert_close(ops.rope_append(qkv, cache.pages, batch, table, norms, options), expected)
    assert_close(cache.pages.data, twin.pages.data, equal_nan=True)
    assert cache.pages.data.isnan().all() == (parts == "q")


def test_values_that_are_narrower_than_keys_are_padded_with_zeros(ops):
    qkv, options = strided(9, (4 + 2) * 20 + 2 * 13), AppendOptions(value_padding=7)
    for backend in (ops, reference):
        cache = Cache([9], kv_heads=2, head_dim=20, block_size=9, dtype=torch.float32)
        backend.rope_append(qkv, cache.pages, cache.batch([(0, 0, 9)]), None, None, options)
        keys, values = cache.pages.data[0].permute(1, 2, 0, 3)
        assert torch.equal(keys.flatten(1), qkv[:, 80:120])
        assert torch.equal(values[..., :13].flatten(1), qkv[:, 120:])
        assert not values[..., 13:].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_values_are_rounded_into_the_cache_as_torch_rounds_them(ops, dtype):
    exact = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).float()
    ties = (exact + exact.roll(1)) / 2
    values = torch.cat([ties, ties * 1.0001, torch.tensor([65519.9, 1e-30] * 128)])
    values = values.where(values.to(dtype).float().abs() < 3e38, 0).view(-1, 256)
    cache = Cache([len(values)], 1, 256, block_size=len(values), dtype=dtype)
    batch = cache.batch([(0, 0, len(values))])
    ops.rope_append(values.repeat(1, 3), cache.pages, batch, rotations(len(values), 256), None)
    assert_close(cache.pages.data[0, 0, 1], values.to(dtype), atol=0, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("column", [8, 23], ids=["key", "value"])
@pytest.mark.parametrize(("window", "spoiled"), [(None, [6, 7, 8, 9]), (2, [6, 7])])
def test_an_overflow_spoils_only_the_tokens_that_see_it(ops, dtype, column, window, spoiled):
    cache, qkv = Cache([10], 1, 8, block_size=4, dtype=dtype), torch.randn(10, 24)
    qkv[6, column] = torch.nan if column == 8 else 65520 if dtype == torch.float16 else torch.inf
    batch = cache.batch([(0, 0, 10)])
    for backend in (ops, reference):
        queries = backend.rope_append(qkv, cache.pages, batch, rotations(10, 8), None)
        out = backend.attention(queries, cache.pages, batch, 1, window)
        assert (~out.isfinite()).any(dim=1).nonzero().flatten().tolist() == spoiled
        assert out[spoiled].isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("query_heads", "kv_heads", "head_dim", "block_size", "window"),
    [
        (9, 3, 64, 16, None),
        (2, 2, 10, 1, 5),
        (7, 1, 80, 24, 70),
        (4, 2, 256, 100, 64),
        (2, 1, 7, 3, None),
    ],
)
def test_attention_matches_the_reference(
    ops, dtype, query_heads, kv_heads, head_dim, block_size, window
):
    lengths = [1, 64, 65, 201, 130]
    cache = Cache(lengths, kv_heads, head_dim, block_size, dtype)
    everything = cache.batch([(s, 0, length) for s, length in enumerate(lengths)])
    qkv = torch.randn(sum(lengths), (query_heads + 2 * kv_heads) * head_dim)
    reference.rope_append(qkv, cache.pages, everything, None, None)

    batch = cache.batch([(3, 200, 201), (0, 0, 1), (2, 0, 65), (1, 63, 64), (4, 60, 130)])
    queries = 2 * torch.randn(len(batch.positions), query_heads * head_dim)
    arguments = queries, cache.pages, batch, head_dim**-0.5, window
    assert_close(ops.attention(*arguments), reference.attention(*arguments), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [None, 50])
def test_attention_is_bit_identical_for_any_chunks_and_block_size(ops, dtype, window):
    qkv, table = torch.randn(150, 10 * 24), rotations(150, 24)

    def attend(block_size, stops):
        cache, outputs = Cache([150], 2, 24, block_size, dtype), []
        for start, stop in itertools.pairwise([0, *stops]):
            batch = cache.batch([(0, start, stop)])
            queries = ops.rope_append(qkv[start:stop], cache.pages, batch, table, None)
            outputs.append(ops.attention(queries, cache.pages, batch, 0.3, window))
        return torch.cat(outputs)

    whole = attend(16, [150])
    assert torch.equal(attend(5, [1, 2, 63, 64, 65, 127, 149, 150]), whole)
    assert torch.equal(attend(256, [37, 129, 150]), whole)


@pytest.mark.parametrize("option", ATTENTION_OPTIONS)
def test_each_option_matches_the_reference_and_is_bit_identical_for_any_chunks(ops, option):
    cache, (window, options) = Cache([150], 2, 64, 7, torch.bfloat16), attention_options(option, 4)
    batch = cache.batch([(0, 0, 150)])
    queries = reference.rope_append(torch.randn(150, 8 * 64), cache.pages, batch, None, None)

    def attend(backend, start, stop):
        rows = queries[start:stop], cache.pages, cache.batch([(0, start, stop)])
        return backend.attention(*rows, 0.3, window, options=options)

    whole = attend(ops, 0, 150)
    assert_close(whole, attend(reference, 0, 150), atol=2e-5, rtol=1e-5)
    for start, stop in [(69, 71), (70, 71), (100, 149)]:
        assert torch.equal(attend(ops, start, stop), whole[start:stop])


@pytest.mark.parametrize(("group", "head_dim"), [(1, 128), (2, 64), (3, 64), (4, 128)])
@pytest.mark.parametrize("window", [None, 50])
def test_a_few_queries_get_the_bits_that_they_would_among_many(ops, group, head_dim, window):
    cache = Cache([150], 2, head_dim, block_size=5, dtype=torch.bfloat16)
    qkv, batch = torch.randn(150, 2 * (group + 2) * head_dim), cache.batch([(0, 0, 150)])
    queries = reference.rope_append(qkv, cache.pages, batch, None, None)
    whole = ops.attention(queries, cache.pages, batch, 0.1, window)
    for start in (0, 63, 64, 147):
        rows = slice(start, start + 4 // group if start < 147 else start + 1)
        few = cache.batch([(0, rows.start, rows.stop)])
        assert torch.equal(ops.attention(queries[rows], cache.pages, few, 0.1, window), whole[rows])


def test_a_batch_of_more_sequences_than_one_round_of_tasks(ops):
    cache = Cache([2] * 300, kv_heads=2, head_dim=8, block_size=2, dtype=torch.float32)
    cache.pages.data.normal_()
    arguments = torch.randn(300, 16), cache.pages, cache.batch([(s, 1, 2) for s in range(300)])
    assert_close(ops.attention(*arguments, 1, None), reference.attention(*arguments, 1, None))


def test_a_block_beyond_32_bit_offsets():
    ops, blocks = load_ops("native", threads=1), 2**31 // (2 * 16 * 64) + 2
    data = map_bytes(blocks * 2 * 16 * 64 * 2).view(torch.bfloat16).view(blocks, 1, 2, 16, 64)
    parts = [0], [(blocks - 1) * 16], [0, 1], [0], [blocks - 1], [-1], [-1]
    pages, batch = Pages(data), Batch(*map(int32, parts))
    qkv = torch.randn(1, 192).bfloat16().float()
    queries = ops.rope_append(qkv, pages, batch, rotations(1, 64), None)
    assert torch.equal(data[-1, 0, 1, 0].float(), qkv[0, 128:])
    assert torch.equal(ops.attention(queries, pages, batch, 1, None), qkv[:, 128:])


def test_the_table_behind_a_window_is_not_followed(ops):
    cache, qkv = Cache([90], 1, 8, block_size=4, dtype=torch.float32), torch.randn(90, 24)
    queries = reference.rope_append(qkv, cache.pages, cache.batch([(0, 0, 90)]), None, None)[83:]
    whole, stale = cache.batch([(0, 83, 90)]), cache.batch([(0, 83, 90)])
    stale.block_table[: (83 - 11) // 4] = 2**28
    for backend in (ops, reference):
        outputs = [backend.attention(queries, cache.pages, b, 1, 12) for b in (whole, stale)]
        assert torch.equal(*outputs)


@pytest.mark.parametrize("window", [None, 5])
def test_positions_before_the_first_are_as_if_they_were_not_there(ops, window):
    whole, rest = (Cache([n], 1, 8, block_size=4, dtype=torch.float32) for n in (70, 69))
    qkv, batches = torch.randn(69, 32), (whole.batch([(0, 1, 70)]), rest.batch([(0, 0, 69)]))
    queries = reference.rope_append(qkv, whole.pages, batches[0], None, None)
    reference.rope_append(qkv, rest.pages, batches[1], None, None)
    expected = reference.attention(queries, rest.pages, batches[1], 1, window)
    for backend in (ops, reference):
        out = backend.attention(
            queries, whole.pages, batches[0], 1, window, options=AttentionOptions(1)
        )
        assert_close(out, expected)


@pytest.mark.parametrize("window", [None, 24])
def test_a_row_sees_as_far_as_its_horizon(ops, window):
    """Rows 20 to 89 are an image's, and the others are text."""
    positions = torch.arange(100, dtype=torch.int32)
    horizons = positions.masked_fill((positions >= 20) & (positions < 90), 89)
    starts, first = torch.tensor([0, 100], dtype=torch.int32), positions[:1]
    batch = Batch(
        positions, positions, starts, first, positions, first, positions, horizons=horizons
    )
    pages, queries = Pages(torch.randn(7, 1, 2, 16, 16)), torch.randn(100, 32)
    keys, values = pages.data[:, 0].transpose(0, 1).flatten(1, 2)[:, :100]
    seen = (positions <= horizons[:, None]) & (positions > positions[:, None] - (window or 100))
    heads = queries.view(100, 2, 16).transpose(0, 1)
    weights = (heads @ keys.T / 4).masked_fill(~seen, -torch.inf).softmax(-1)
    expected = (weights @ values).transpose(0, 1).flatten(1)
    assert_close(ops.attention(queries, pages, batch, 0.25, window), expected, atol=1e-5, rtol=1e-4)
