"""What the shared tests leave out: narrow activations, and a workspace that rows take turns at."""

import pytest
import torch

from splitserve.kernels.ops import Entries
from splitserve.kernels.triton_ops import indexer
from tests.kernels import test_sparse as shared
from tests.kernels.triton_ops.comparison import assert_near, reference, strided


@pytest.mark.parametrize(
    ("dtype", "page_dtype"),
    [(torch.bfloat16, torch.bfloat16), (torch.float16, torch.float8_e4m3fn)],
    ids=str,
)
def test_the_published_shape_in_narrow_dtypes(make_ops, dtype, page_dtype):
    cache = shared.filled([200], 576, 1, 16, page_dtype)
    chosen = torch.randperm(198)[:70].sort().values.int().repeat(2, 1)
    sources = [Entries(cache.pages, cache.batch([(0, 198, 200)]), chosen=chosen)]
    queries = strided(2, 20 * 576, dtype)
    expected = reference.sparse_attention(queries.float(), sources, 0.04, 512)
    assert_near(make_ops(dtype).sparse_attention(queries, sources, 0.04, 512), expected, dtype)


def test_rows_take_turns_at_a_small_workspace(make_ops, monkeypatch):
    monkeypatch.setattr(indexer, "_WORKSPACE_RANKS", 200)
    ops, keys = make_ops(torch.bfloat16), shared.small_integers(90, 16)
    cache = shared.filled([90], 16, 1, 16, torch.bfloat16, rows=keys)
    inputs = shared.small_integers(5, 70 * 16), shared.small_integers(5, 70)
    rest = Entries(cache.pages, cache.batch([(0, 85, 90)])), 9, 90
    chosen = ops.select_entries(inputs[0].bfloat16(), inputs[1], *rest)
    assert torch.equal(chosen, reference.select_entries(*inputs, *rest))
    assert len(ops.launched("pick_entries")) == 3


def test_any_chunks_and_blocks_give_the_same_bits(ops):
    shared.check_invariance(ops, rows=12)
