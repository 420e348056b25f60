import dataclasses
import itertools

import pytest
import torch
from torch.testing import assert_close

from splitserve.kernels.host_memory import map_bytes
from splitserve.kernels.ops import PLAIN_ATTENTION, Batch, HeadNorms, Pages
from splitserve.kernels.triton_ops import TritonOps
from tests.kernels import test_pages
from tests.kernels.operands import (
    ATTENTION_OPTIONS,
    SCALED_DTYPES,
    Cache,
    attention_options,
    int32,
    padded,
    rotations,
    with_nan_rows,
    with_scattered_table,
)
from tests.kernels.triton_ops.comparison import assert_near, reference, strided

BF16, FP16, FP32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn


def filled_cache(lengths, kv_heads, width, block_size, dtype, planes=2):
    cache = Cache(lengths, kv_heads, width, block_size, dtype, planes)
    slots = cache.batch([(s, 0, length) for s, length in enumerate(lengths)]).slots
    rows = Pages(torch.randn(1, kv_heads, planes, len(slots), width))
    reference.copy_tokens(rows, int32(range(len(slots))), cache.pages, slots)
    return cache


def check_attention(
    ops, cache, spans, heads, window=None, value_width=None, options=PLAIN_ATTENTION
):
    decode_only = all(stop - start <= 1 for _, start, stop in spans)
    batch = dataclasses.replace(with_scattered_table(cache.batch(spans)), decode_only=decode_only)
    for first, (_, start, _) in zip(batch.table_starts.tolist(), spans, strict=True):
        stale = max(0, start - window + 1) // cache.pages.data.shape[3] if window else 0
        batch.block_table[first : first + stale] = 2**28  # those blocks have been freed
    width, dtype = cache.pages.data.shape[-1], ops.activation_dtype
    queries = strided(len(batch.slots), heads * width, dtype)
    rest = width**-0.5, window, value_width, options
    out = ops.attention(with_nan_rows(queries, 3), cache.pages, padded(batch, 3, 2), *rest)
    expected = reference.attention(queries.float(), cache.pages, batch, *rest)
    assert out.dtype == dtype
    assert_near(out[:-3], expected, dtype)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("dtype", "page_dtype", "heads", "kv_heads", "head_dim", "block_size", "window"),
    [
        (FP32, BF16, 2, 2, 7, 3, 70),
        (BF16, BF16, 6, 2, 128, 16, None),
        (FP16, FP16, 5, 1, 80, 1024, 300),
        (BF16, E4M3, 3, 1, 64, 1, 1),
        (FP16, torch.float8_e5m2, 2, 2, 24, 7, None),
        (BF16, torch.int8, 7, 1, 256, 48, 130),
        pytest.param(BF16, FP32, 35, 1, 16, 16, None, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_long_ragged_sequences_match_the_reference(
    make_ops, deterministic, dtype, page_dtype, heads, kv_heads, head_dim, block_size, window
):
    ops = make_ops(dtype, deterministic, processors=32)
    cache = filled_cache([801, 257, 2, 300], kv_heads, head_dim, block_size, page_dtype)
    check_attention(ops, cache, [(0, 800, 801), (1, 9, 9), (2, 0, 1), (3, 255, 256)], heads, window)
    check_attention(ops, cache, [(1, 256, 257), (3, 250, 290), (2, 0, 2)], heads, window)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("page_dtype", [BF16, torch.int8], ids=str)
@pytest.mark.parametrize("option", ATTENTION_OPTIONS)
def test_each_option_matches_the_reference(make_ops, deterministic, page_dtype, option):
    ops, (window, options) = (
        make_ops(BF16, deterministic, processors=32),
        attention_options(option, 4),
    )
    cache = filled_cache([561, 300, 3], 2, 16, 16, page_dtype)
    for spans in ([(0, 560, 561), (2, 0, 1)], [(1, 200, 290), (2, 0, 3), (0, 558, 561)]):
        check_attention(ops, cache, spans, 4, window, options=options)


def splits_by_sequence(ops):
    items = torch.cat([launch["items"] for launch in ops.launched("attend")]).tolist()
    return {sequence: splits for sequence, _, _, splits in items if sequence >= 0}


@pytest.mark.parametrize(("processors", "splits"), [(1, 3), (1000, 70)], ids=["full", "empty"])
def test_a_very_long_sequence_is_split_whether_or_not_the_card_is_full(
    make_ops, processors, splits
):
    cache, ops = filled_cache([9001, 70], 1, 16, 16, FP32), make_ops(processors=processors)
    check_attention(ops, cache, [(1, 69, 70), (0, 9000, 9001)], 3)
    assert splits_by_sequence(ops) == {0: 1, 1: splits}


@pytest.mark.parametrize(
    ("deterministic", "window"), [(False, None), (False, 1100), (True, None)], ids=str
)
def test_short_chunks_over_a_long_cache_are_split(make_ops, deterministic, window):
    cache = filled_cache([1300, 1540, 30], 1, 16, 16, BF16)
    ops = make_ops(BF16, deterministic, processors=8)
    check_attention(ops, cache, [(2, 0, 30), (0, 1295, 1300), (1, 1490, 1540)], 4, window)
    fresh, draft, tail = (splits_by_sequence(ops)[sequence] for sequence in range(3))
    assert fresh == 1 < min(draft, tail)


@pytest.mark.slow
def test_the_last_fixed_split_has_no_end(make_ops):
    cache = filled_cache([36000], 1, 16, 16, FP32)
    for processors in (1, 1000):
        ops = make_ops(deterministic=True, processors=processors)
        check_attention(ops, cache, [(0, 35999, 36000)], 2)


@pytest.mark.parametrize(
    ("dtype", "page_dtype", "heads", "rank", "rope"),
    [(BF16, BF16, 64, 512, 64), (BF16, E4M3, 3, 512, 64), (FP32, torch.int8, 5, 21, 6)],
    ids=str,
)
def test_latent_attention_matches_the_reference(make_ops, dtype, page_dtype, heads, rank, rope):
    cache = filled_cache([300, 70], 1, rank + rope, 24, page_dtype, planes=1)
    spans = [(0, 299, 300), (1, 62, 70)]
    check_attention(make_ops(dtype, processors=32), cache, spans, heads, value_width=rank)


def test_a_card_without_e4m3_reads_and_writes_its_bytes(make_ops):
    ops = make_ops(BF16, capability=80)
    test_pages.test_every_tie_is_quantised_to_the_even_neighbour(ops, E4M3)
    check_attention(ops, filled_cache([90, 5], 1, 32, 16, E4M3), [(0, 89, 90), (1, 0, 5)], 3)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("planes", [1, 2])
@pytest.mark.parametrize("fault", [torch.inf, -torch.inf, torch.nan])
def test_a_fault_spoils_only_later_rows_across_tiles_and_splits(
    make_ops, deterministic, planes, fault
):
    cache, ops = filled_cache([400], 1, 16, 400, FP32, planes), make_ops(FP32, deterministic)
    cache.pages.data[0, 0, -1, 250, 3] = fault
    batch = cache.batch([(0, 240, 330), (0, 399, 400), (0, 249, 250)])
    out = ops.attention(torch.randn(92, 32), cache.pages, batch, 0.3, None)
    assert out[batch.positions < 250].isfinite().all()
    assert out[batch.positions >= 250].isnan().all()


@pytest.mark.parametrize("window", [None, 290])
@pytest.mark.parametrize(("dtype", "page_dtype"), [(FP32, FP32), (BF16, torch.int8)], ids=str)
def test_deterministic_attention_gives_the_same_bits_by_any_route(
    make_ops, window, dtype, page_dtype
):
    queries = torch.randn(800, 3 * 24).to(dtype)

    def attend(block_size, stops, processors, decode_only=False):
        torch.manual_seed(1)
        rows = Pages(torch.randn(1, 1, 2, 800, 24))
        cache = Cache([800], 1, 24, block_size, page_dtype)
        slots = cache.batch([(0, 0, 800)]).slots
        reference.copy_tokens(rows, int32(range(800)), cache.pages, slots)
        batch = cache.batch([(0, start, stop) for start, stop in itertools.pairwise(stops)])
        batch = dataclasses.replace(batch, decode_only=decode_only)
        ops = make_ops(dtype, deterministic=True, processors=processors)
        return ops.attention(queries[stops[0] : stops[-1]], cache.pages, batch, 0.3, window)

    whole = attend(16, [750, 800], 1)
    assert torch.equal(attend(5, [750, 751, 767, 769, 799, 800], 1000), whole)
    for processors in (1, 1000):  # one program for a row, then one for each split
        assert torch.equal(attend(256, [767, 768, 769], processors, True), whole[17:19])


@pytest.mark.parametrize("page_dtype", [BF16, *SCALED_DTYPES])
def test_appends_from_16_bit_activations_match_the_reference(make_ops, page_dtype):
    ops, norms = make_ops(BF16), HeadNorms(torch.randn(24), torch.randn(24), 1e-3)

    def check(append, planes, heads, width, inputs, *weights):
        cache = Cache([9, 30], heads, width, 7, page_dtype, planes)
        batch, twin = cache.batch([(0, 8, 9), (1, 3, 30)]), cache.twin()
        batch.slots[5] = -1
        out = getattr(ops, append)(*inputs, cache.pages, batch, *weights)
        wide = [x.float() for x in inputs]
        assert_near(out, getattr(reference, append)(*wide, twin.pages, batch, *weights), BF16)
        # The norms' sums are added in another order, which may tip a rounding.
        assert (cache.pages.data.float() - twin.pages.data.float()).nan_to_num().bool().sum() <= 2
        assert torch.equal(cache.pages.data.float().isnan(), twin.pages.data.float().isnan())
        assert_close(cache.pages.scales, twin.pages.scales, equal_nan=True)

    check("rope_append", 2, 3, 24, [strided(28, 12 * 24, BF16)], rotations(30, 24), norms)
    inputs = [strided(28, width, BF16) for width in (3 * 16, 3 * 21, 27)]
    check("latent_append", 1, 1, 27, inputs, rotations(30, 6), torch.randn(21), 1e-3)


def test_a_copy_of_rows_as_wide_as_a_recurrent_state(ops):
    source, target = Pages(torch.randn(3, 2, 2, 1, 5000)), Pages(torch.zeros(4, 2, 2, 1, 5000))
    ops.copy_tokens(source, int32([2, 0]), target, int32([1, 3]))
    assert torch.equal(target.data[[1, 3]], source.data[[2, 0]])
    assert not target.data[[0, 2]].any()


def test_a_block_beyond_32_bit_offsets(device):
    ops, shape = TritonOps(device), (2**31 // (2 * 16 * 64) + 2, 1, 2, 16, 64)
    if device.type == "cpu":
        data = map_bytes(2 * torch.Size(shape).numel()).view(BF16).view(shape)
    else:
        data = torch.zeros(shape, dtype=BF16, device=device)
    last = len(data) - 1
    parts = [0], [last * 16], [0, 1], [0], [last], [-1], [-1]
    batch = Batch(*(int32(part).to(device) for part in parts))
    qkv = torch.randn(1, 192).bfloat16().to(device, FP32)
    queries = ops.rope_append(qkv, Pages(data), batch, None, None)
    assert torch.equal(data[-1, 0, 1, 0].float(), qkv[0, 128:])
    assert_close(ops.attention(queries, Pages(data), batch, 0.1, None), qkv[:, 128:])
