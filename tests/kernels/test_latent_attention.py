import itertools

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from splitserve.kernels.reference import TorchOps
from tests.kernels.operands import DTYPES, Cache, rotations, stack_of, strided

reference = TorchOps()


def latent_cache(lengths, width, block_size, dtype):
    return Cache(lengths, 1, width, block_size, dtype, planes=1)


def test_the_absorbed_form_equals_attention_over_expanded_keys_and_values(ops):
    rows, heads, nope, rope, rank, value = 70, 3, 10, 6, 21, 9
    queries, latent = strided(rows, heads * (nope + rope)), strided(rows, rank + rope)
    up_key, up_value = torch.randn(heads, nope, rank) / 4, torch.randn(heads, value, rank) / 4
    norm, table = torch.randn(rank), rotations(rows, rope)

    def rotate(x):
        turned = torch.complex(*x.chunk(2, dim=-1)) * torch.complex(*table.chunk(2, dim=-1))
        return torch.cat([turned.real, turned.imag], dim=-1)

    normed = functional.rms_norm(latent[:, :rank], [rank], norm, 1e-3)
    by_head = queries.unflatten(1, (heads, -1)).transpose(0, 1)
    expected = functional.scaled_dot_product_attention(
        torch.cat([by_head[..., :nope], rotate(by_head[..., nope:])], dim=2),
        torch.cat([normed @ up_key.mT, rotate(latent[:, rank:]).expand(heads, -1, -1)], dim=2),
        normed @ up_value.mT,
        is_causal=True,
    )
    for backend in (ops, reference):
        cache = latent_cache([rows], rank + rope, 16, torch.float32)
        pages, batch = cache.pages, cache.batch([(0, 0, rows)])
        absorbed = backend.head_linear(queries, stack_of(backend, up_key.mT))
        x = backend.latent_append(queries, absorbed, latent, pages, batch, table, norm, 1e-3)
        x = backend.attention(x, pages, batch, (nope + rope) ** -0.5, None, value_width=rank)
        x = backend.head_linear(x, stack_of(backend, up_value))
        assert_close(x, expected.transpose(0, 1).flatten(1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "rank", "rope"), [(5, 21, 6), (4, 512, 64), (1, 960, 64)])
def test_latent_attention_matches_the_reference(ops, dtype, heads, rank, rope):
    cache = latent_cache([70, 1, 131], rank + rope, 24, dtype)
    batch = cache.batch([(0, 0, 70), (1, 0, 1), (2, 0, 131)])
    inputs = strided(202, heads * rope), strided(202, heads * rank), strided(202, rank + rope)
    ops.latent_append(*inputs, cache.pages, batch, rotations(131, rope), torch.randn(rank), 1e-6)
    batch = cache.batch([(2, 130, 131), (1, 0, 1), (0, 40, 70)])
    arguments = strided(32, heads * (rank + rope)), cache.pages, batch, rank**-0.5, None, rank
    assert_close(ops.attention(*arguments), reference.attention(*arguments), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_chunks_give_the_same_bits_and_a_fault_spoils_only_later_rows(ops, dtype):
    inputs = strided(90, 3 * 12), strided(90, 3 * 40), strided(90, 48)
    inputs[2][85, 0] = torch.inf
    weights = rotations(90, 8), torch.randn(40), 1e-6

    def attend(block_size, stops):
        cache, outputs = latent_cache([90], 48, block_size, dtype), []
        for start, stop in itertools.pairwise([0, *stops]):
            batch, chunk = cache.batch([(0, start, stop)]), [x[start:stop] for x in inputs]
            queries = ops.latent_append(*chunk, cache.pages, batch, *weights)
            outputs.append(ops.attention(queries, cache.pages, batch, 0.2, None, value_width=40))
        return torch.cat(outputs)

    whole = attend(16, [90])
    assert whole[:85].isfinite().all()
    assert whole[85:].isnan().all()
    assert_close(attend(5, [0, 1, 64, 65, 85, 86, 90]), whole, atol=0, rtol=0, equal_nan=True)
