"""The ops of sparse and compressed attention."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from splitserve.kernels.ops import AttentionOptions, Entries, Rotation
from splitserve.kernels.reference import TorchOps
from tests.kernels.operands import (
    DTYPES,
    Cache,
    int32,
    padded,
    rotations,
    strided,
    with_nan_rows,
    with_scattered_table,
)

reference = TorchOps()
RUNS = [(1, 7), (3, 16), (4, 3)]  # tokens in an entry, and in a block


def filled(lengths, width, run, block_size, dtype=torch.float32, planes=1, rows=None):
    cache = Cache(lengths, 1, width, block_size, dtype, planes, run)
    rows = torch.randn(sum(lengths), planes * width) if rows is None else rows
    reference.append_entries(rows, cache.pages, cache.batch(whole(lengths)))
    return cache


def whole(lengths):
    return [(sequence, 0, length) for sequence, length in enumerate(lengths)]


def ragged(cache, spans):
    """With two rows of padding."""
    return padded(with_scattered_table(cache.batch(spans)), 2, 2)


def small_integers(*shape):
    """Their scores are exact in any order of summation, and often tie."""
    return torch.randint(-2, 3, shape).float()


@pytest.mark.parametrize(
    "options", [{}, {"interleaved": True, "trailing": True, "lag": 3}, {"trailing": True}], ids=str
)
def test_heads_turn_as_in_the_reference_and_turn_back(ops, options):
    x, positions, norm = strided(5, 3 * 22), int32([0, 2, 3, 9, 4]), torch.randn(22)
    rotation = Rotation(rotations(10, 6), **options)
    arguments = x, 22, positions, rotation, norm, 0.1
    assert_close(ops.rotate_heads(*arguments), reference.rotate_heads(*arguments))
    turned = ops.rotate_heads(x, 22, positions, rotation)
    moved = (turned != x).any(dim=0).view(3, 22).any(dim=0).nonzero().flatten().tolist()
    assert moved == list(range(16, 22) if options else range(6))
    assert_close(ops.rotate_heads(turned, 22, positions, replace(rotation, backwards=True)), x)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("run", "block_size"), RUNS)
def test_entries_are_stored_as_the_reference_stores_them(ops, dtype, run, block_size):
    cache = Cache([40, 9], 1, 12, block_size, dtype, 2, run)
    twin, batch = cache.twin(), ragged(cache, [(1, 8, 9), (0, 2, 40)])
    rows = with_nan_rows(strided(39, 24), 2)
    ops.append_entries(rows, cache.pages, batch)
    reference.append_entries(rows, twin.pages, batch)
    assert torch.equal(cache.memory, twin.memory)


@pytest.mark.parametrize("overlap", [1, 2])
def test_a_run_is_pooled_by_the_softmax_of_its_gates(ops, overlap):
    run, width = 3, 21
    rows, bias = torch.randn(14, 2 * overlap * width), torch.randn(run, overlap * width)
    cache = filled([11, 3], overlap * width, 1, 4, planes=2, rows=rows)
    expected = torch.zeros(14 + 2, width)
    for last, is_first in [(2, True), (5, False), (8, False), (13, True)]:
        values, gates = rows[last - 2 : last + 1].chunk(2, dim=1)
        values, gates = values[:, -width:], (gates + bias)[:, -width:]
        if overlap == 2 and not is_first:
            earlier, their_gates = rows[last - 5 : last - 2].chunk(2, dim=1)
            values = torch.cat([earlier[:, :width], values])
            gates = torch.cat([(their_gates + bias)[:, :width], gates])
        expected[last] = (values * gates.softmax(dim=0)).sum(dim=0)
    for backend in (ops, reference):
        pooled = backend.compress(cache.pages, ragged(cache, whole([11, 3])), bias, width)
        assert_close(pooled, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("run", "block_size", "top_k", "length"), [(1, 16, 500, 2300), (3, 7, 5, 230)]
)
def test_the_best_entries_win_and_ties_go_to_the_earlier(
    ops, dtype, run, block_size, top_k, length
):
    keys = small_integers(length + 20, 6)
    cache = filled([length, 20], 6, run, block_size, dtype, rows=keys)
    batch = ragged(cache, [(1, 0, 1), (1, 18, 20), (0, length - 2, length)])
    queries, weights = (with_nan_rows(small_integers(5, n), 2) for n in (3 * 6, 3))
    arguments = queries, weights, Entries(cache.pages, batch, first=1), top_k, length // run
    chosen = ops.select_entries(*arguments)[:5]
    assert torch.equal(chosen, reference.select_entries(*arguments)[:5])
    assert chosen[0].tolist() == [-1] * top_k

    scores = (weights[4] @ (queries[4].view(3, 6) @ keys[run - 1 : length : run].T).relu()).tolist()
    ranked = sorted(range(1, len(scores)), key=lambda entry: (-scores[entry], entry))
    assert scores[ranked[top_k - 1]] == scores[ranked[top_k]], "the test needs a tie"
    assert chosen[4].tolist() == sorted(ranked[:top_k])


def test_scaled_keys_are_ranked_by_their_values_and_nan_ranks_last(ops):
    keys = torch.tensor([1, 7, torch.nan, -3, 5, 0.5])[:, None].repeat(1, 4)
    cache = filled([6], 4, 1, 4, torch.int8, rows=keys)
    entries = Entries(cache.pages, cache.batch([(0, 5, 6)] * 2))
    for backend in (ops, reference):
        chosen = backend.select_entries(
            torch.ones(2, 4), torch.tensor([[1.0], [-1]]), entries, 2, 6
        )
        assert chosen.tolist() == [[1, 4], [3, 5]]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("heads", "width", "value_width"), [(3, 27, 21), (101, 80, 64)])
def test_attending_to_every_entry_is_dense_attention(ops, dtype, heads, width, value_width):
    cache = filled([131, 3], width, 1, 24, dtype)
    batch, sinks = ragged(cache, [(1, 2, 3), (0, 129, 131)]), torch.randn(heads)
    queries, options = with_nan_rows(strided(3, heads * width), 2), AttentionOptions(1, sinks=sinks)
    dense = reference.attention(queries, cache.pages, batch, 0.2, None, value_width, options)
    for backend in (ops, reference):
        sources = [Entries(cache.pages, batch, first=1)]
        sparse = backend.sparse_attention(queries, sources, 0.2, value_width, sinks)
        assert_close(sparse[:3], dense[:3], atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("run", "block_size"), RUNS[1:])
def test_only_the_window_and_the_chosen_entries_are_read(ops, run, block_size):
    """All the others are NaN."""
    rows, sinks, chosen = torch.randn(2, 60, 10), torch.randn(4), [0, 5, 6, 13]
    read = torch.zeros(2, 60, 1, dtype=torch.bool)
    read[0, -6:] = read[1, [(entry + 1) * run - 1 for entry in chosen]] = True
    window, compressed = (
        filled([60], 10, tokens, block_size, rows=own)
        for tokens, own in zip([1, run], rows.where(read, torch.nan), strict=True)
    )
    sources = [
        Entries(window.pages, window.batch([(0, 59, 60)]), window=6),
        Entries(compressed.pages, compressed.batch([(0, 59, 60)]), chosen=int32([chosen])),
    ]
    queries, keys = strided(1, 4 * 10), rows[read[..., 0]]
    scores = torch.cat([queries.view(4, 10) @ keys.T * 0.3, sinks[:, None]], dim=1)
    expected = (scores.softmax(dim=1)[:, :-1] @ keys).view(1, -1)
    for backend in (ops, reference):
        assert_close(backend.sparse_attention(queries, sources, 0.3, sinks=sinks), expected)


def test_any_chunks_and_blocks_give_the_same_bits_and_a_fault_spoils_no_earlier_row(ops):
    check_invariance(ops, rows=150)


def check_invariance(ops, rows):
    inputs = strided(rows, 2 * 2 * 8), strided(rows, 5 * 8), strided(rows, 5), strided(rows, 8)
    bias, top_k, fault = torch.randn(2, 2 * 8), rows // 2 - 4, rows - 3
    inputs[3][fault, 0] = torch.inf

    def attend(block_size, stops):
        pending = Cache([rows], 1, 2 * 8, block_size, torch.float32)
        window, entries = (Cache([rows], 1, 8, block_size, torch.bfloat16, 1, n) for n in (1, 2))
        for start, stop in itertools.pairwise([0, *stops]):
            pooled, queries, weights, keys = (x[start:stop] for x in inputs)
            own = [(c.pages, c.batch([(0, start, stop)])) for c in (pending, window, entries)]
            ops.append_entries(pooled, *own[0])
            ops.append_entries(keys, *own[1])
            ops.append_entries(ops.compress(*own[0], bias, 8), *own[2])
            chosen = ops.select_entries(queries, weights, Entries(*own[2]), top_k, rows // 2)
            sources = [Entries(*own[1], window=2), Entries(*own[2], chosen=chosen)]
            yield ops.sparse_attention(queries, sources, 0.3)

    [together] = attend(16, [rows])
    assert together.isnan().any(dim=1).nonzero().flatten().tolist() == [fault, fault + 1]
    apart = torch.cat(list(attend(5, [0, 1, rows // 2, rows - 1, rows])))
    assert_close(apart, together, atol=0, rtol=0, equal_nan=True)
