"""The expanded form of latent attention, against the reference's absorbed form."""

import pytest
import torch

from splitserve.kernels.ops import CPU, LatentWeights
from splitserve.kernels.triton_ops import selection
from tests.kernels.operands import padded, stack_of, with_nan_rows, with_scattered_table
from tests.kernels.triton_ops.comparison import TOLERANCES, reference
from tests.kernels.triton_ops.conftest import CUDA, ON_A_GPU
from tests.kernels.triton_ops.test_attention import filled_cache

BF16, FP32 = torch.bfloat16, torch.float32
SMALL, DEEPSEEK = (40, 10, 6, 9), (512, 128, 64, 128)  # rank, nope, rope, a value's width
# With SMALL, a chunk of 25 rows repays a long cache, and a whole prompt needs 50.
SPANS = [(0, 99, 100), (1, 0, 70), (2, 0, 40), (3, 100, 140), (4, 80, 90)]


def attend(ops, spans, sizes=SMALL, page_dtype=FP32, fault=None, first=0):
    """Checks the result, and gives it with the number of keys that were expanded."""
    (rank, nope, rope, value), heads, dtype = sizes, 2, ops.activation_dtype
    cache = filled_cache([stop for *_, stop in spans], 1, rank + rope, 24, page_dtype, planes=1)
    batch = with_scattered_table(cache.batch(spans))
    if fault is not None:
        block, token = divmod(int(batch.slots[fault]), 24)
        cache.pages.data[block, 0, 0, token, 3] = torch.inf
    shapes = [(heads, rank, nope), (heads, value, rank)]
    matrices = [(torch.randn(shape) * rank**-0.5).to(dtype).float() for shape in shapes]
    exact = LatentWeights(*(stack_of(reference, each) for each in matrices))
    stored = LatentWeights(*(stack_of(ops, each, dtype) for each in matrices))
    queries = torch.randn(len(batch.slots), heads * (nope + rope)).to(dtype).float()
    into_latent = reference.head_linear(queries, exact.into_latent).unflatten(1, (heads, rank))
    rotated = torch.randn(len(queries), heads, rope).to(dtype)  # unlike the queries' own parts
    absorbed, scale = torch.cat([into_latent, rotated], dim=2).flatten(1), (nope + rope) ** -0.5

    expected = reference.latent_attention(
        absorbed, queries, cache.pages, batch, scale, exact, first
    )
    inputs = (with_nan_rows(x, 3).to(dtype) for x in (absorbed, queries))
    out = ops.latent_attention(*inputs, cache.pages, padded(batch, 3, 2), scale, stored, first)[:-3]
    assert torch.equal(out.isnan(), expected.isnan())
    error, size = ((x.nan_to_num().norm(dim=1)) for x in (out - expected, expected))
    assert (error <= TOLERANCES[dtype] * size).all()
    return out, sum(int(launch["used"]) for launch in ops.launched("expand_latents")[:1])


@pytest.mark.parametrize(
    ("dtype", "page_dtype"),
    [(FP32, FP32), (BF16, torch.float8_e4m3fn), (FP32, torch.int8)],
    ids=str,
)
def test_only_the_chunks_that_repay_it_are_expanded(make_ops, dtype, page_dtype):
    assert attend(make_ops(dtype), SPANS, SMALL, page_dtype)[1] == 70 + 140


def test_a_chunk_with_no_room_stays_absorbed_and_a_fault_spoils_only_later_rows(ops, monkeypatch):
    monkeypatch.setattr(selection, "_ROOM_TOKENS", 0)
    monkeypatch.setattr(selection, "_LEAST_ROOM_PER_ROW", 1)
    out, expanded = attend(ops, SPANS, fault=50)
    assert expanded == 70
    assert out.isnan().any(dim=1).nonzero().flatten().tolist() == list(range(50, 71))


def test_both_forms_can_leave_out_the_first_position(ops):
    assert attend(ops, [(0, 99, 100), (1, 1, 70)], first=1)[1] == 70


def test_deterministic_kernels_expand_nothing(invariant):
    assert attend(invariant, [(0, 0, 70)])[1] == 0


@pytest.mark.parametrize(
    "device",
    [pytest.param(CPU, marks=pytest.mark.slow), pytest.param(CUDA, marks=ON_A_GPU)],
    ids=str,
)
def test_deepseeks_shape_is_expanded(make_ops):
    assert attend(make_ops(BF16), [(0, 0, 700), (1, 500, 600)], DEEPSEEK, BF16)[1] == 700
