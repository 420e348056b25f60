import itertools

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from splitserve.kernels.quantised import Factor, Quantised
from splitserve.kernels.quantisers import QUANTISERS
from tests.kernels.operands import int32
from tests.kernels.triton_ops.comparison import ACTIVATION_DTYPES, assert_near, strided
from tests.support.quantised import KINDS, in_act_order, quantised_stack, random_quantised

BF16, FP32, E4M3 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
H100 = {"processors": 132}


def in_fp8(x):
    """Each run of 128 rounded under its own scale."""
    units = functional.pad(x.float(), (0, -x.shape[1] % 128)).unflatten(1, (-1, 128))
    scales = units.abs().amax(dim=2, keepdim=True) / 448
    return ((units / scales).to(E4M3).float() * scales).flatten(1)[:, : x.shape[1]]


def rounds_to_fp8(ops, kind, x, tokens):
    return kind == "block_fp8" and x.itemsize == 2 and tokens > 4 and ops._gpu.converts_e4m3


def expert_products(x, matrices, ids):
    """Any id without a matrix gives zeros."""
    every = torch.stack([x.float() @ matrix.dequantise().T for matrix in matrices])
    ids = ids.flatten().long()
    rows = torch.arange(len(ids)) // (len(ids) // len(x))
    held = (ids >= 0) & (ids < len(matrices))
    return every[ids.clamp(0, len(matrices) - 1), rows].where(held[:, None], 0)


# A GPU compiles two kernels for each case, so the kinds take turns.
SHAPES = [(3, 21, 475), (20, 70, 300), (300, 9, 256)]
CASES = [
    *zip(KINDS, itertools.cycle(ACTIVATION_DTYPES[1:]), itertools.cycle(SHAPES)),
    *(("block_fp8", BF16, shape) for shape in [(0, 5, 32), (5, 1, 1), *SHAPES]),
    ("block_fp8", FP32, SHAPES[1]),
]


@pytest.mark.parametrize(("kind", "dtype", "shape"), CASES, ids=str)
def test_linear_is_that_of_the_dequantised_matrix(make_ops, kind, dtype, shape):
    rows, outputs, inputs = shape
    ops, matrix = make_ops(dtype), random_quantised(kind, outputs, inputs)
    x, bias = strided(rows, inputs, dtype), torch.randn(outputs)
    seen = in_fp8(x) if rounds_to_fp8(ops, kind, x, rows) else x.float()
    weight = quantised_stack(ops, [matrix]).only(bias)
    for wide, out_dtype in [(False, dtype), (True, FP32)]:
        out = ops.linear(x, weight, wide)
        assert out.dtype == out_dtype
        assert_near(out, seen @ matrix.dequantise().T + bias, dtype)


@pytest.mark.parametrize("kind", [*KINDS, "int4", "int6"])
def test_every_kind_is_stored_at_its_own_width_and_gives_back_its_weights(ops, kind):
    random = kind in KINDS
    matrix = random_quantised(kind, 12, 512) if random else QUANTISERS[kind](torch.randn(12, 512))
    stack, weights = quantised_stack(ops, [matrix]), matrix.dequantise()
    assert stack.data.nbytes == 12 * 512 * int(matrix.encoding[-1]) // 8
    for stored, factor in zip(stack.quantised.factors, matrix.factors, strict=True):
        assert stored.values.nbytes == factor.values.nbytes
    rows = ops.embed(torch.arange(4, 18).int(), stack.only(None), first=5, scale=2)
    assert_close(rows, functional.pad(2 * weights, (0, 0, 1, 1)), atol=1e-6, rtol=1e-6)
    x = torch.randn(2, 512)
    assert_near(ops.linear(x, stack.only(None)), x @ weights.T, FP32)


@pytest.mark.parametrize("kind", ["q5_k", "nvfp4", "block_fp8"])
@pytest.mark.parametrize(("rows", "row_per_id"), [(1, False), (11, True), (90, False)])
def test_expert_linear_is_that_of_the_dequantised_matrices(make_ops, kind, row_per_id, rows):
    ops, matrices = make_ops(BF16), [random_quantised(kind, 67, 200) for _ in range(3)]
    ids = torch.randint(1, 6, [rows, 4], dtype=torch.int32)[:, :3]
    x = strided(rows * (3 if row_per_id else 1), 200, BF16)
    if row_per_id:
        x[(ids.flatten() < 2) | (ids.flatten() > 4)] = torch.nan
    seen = in_fp8(x) if rounds_to_fp8(ops, kind, x, rows) else x
    out = ops.expert_linear(x, quantised_stack(ops, matrices), ids, first=2)
    assert_near(out, expert_products(seen, matrices, ids - 2), BF16)


@pytest.mark.parametrize("kind", ["awq", "block_fp8"])
def test_each_matrix_takes_its_inputs_in_its_own_order(make_ops, kind):
    ops, matrices = make_ops(BF16), [random_quantised(kind, 20, 384) for _ in range(2)]
    matrices = [
        in_act_order(matrix, 200) if kind == "awq" else matrix.keep(5 + 90 * n, 200)
        for n, matrix in enumerate(matrices)
    ]
    # Fp8 holds these exactly, however they are grouped.
    x, ids = torch.randn(5, 200).sign().to(BF16), int32([[2, 1, 0]] * 5)
    expected = expert_products(x, matrices, ids - 1)
    assert_near(ops.expert_linear(x, quantised_stack(ops, matrices), ids, 1), expected, BF16)
    weight = quantised_stack(ops, matrices[1:]).only(None)
    assert_near(ops.linear(x, weight), expected[::3], BF16)
    assert_close(ops.embed(int32([19, 3]), weight), matrices[1].dequantise()[[19, 3]])


@pytest.mark.parametrize("size", [1, 24, 100, 256, 300])
def test_fp8_groups_may_have_any_size(make_ops, size):
    ops, codes = make_ops(BF16), random_quantised("block_fp8", 6, 300).codes
    matrix = Quantised("fp8", codes, (Factor(torch.rand(6, -(-300 // size)), size),))
    x = torch.randn(5, 300).sign().to(BF16)
    out = ops.linear(x, quantised_stack(ops, [matrix]).only(None))
    assert_near(out, x.float() @ matrix.dequantise().T, BF16)


def test_a_card_without_fp8_leaves_the_activations_as_they_are(make_ops):
    ops, matrix = make_ops(BF16, capability=80), random_quantised("block_fp8", 20, 256)
    x = torch.randn(9, 256).to(BF16)
    out = ops.linear(x, quantised_stack(ops, [matrix]).only(None), wide=True)
    assert_near(out, x.float() @ matrix.dequantise().T, FP32)


@pytest.mark.parametrize(("rows", "folds"), [(1, 4), (4, 4), (5, 2), (17, 1)])
@pytest.mark.parametrize("kind", ["q6_k", "block_fp8"])
def test_a_few_rows_get_more_programs_and_the_same_product(make_ops, kind, rows, folds):
    ops, matrix = make_ops(BF16, **H100), random_quantised(kind, 40, 1000)
    x = strided(rows, 1000, BF16)
    out = ops.linear(x, quantised_stack(ops, [matrix]).only(None))
    [launch] = ops.launched("multiply_codes")
    assert (launch["folds"], launch["tile_outputs"]) == (folds, 64 // folds)
    seen = in_fp8(x) if rounds_to_fp8(ops, kind, x, rows) else x.float()
    assert_near(out, seen @ matrix.dequantise().T, BF16)


@pytest.mark.parametrize("kind", ["awq", "block_fp8"])
def test_a_deterministic_row_has_the_same_bits_in_any_batch_and_as_an_expert(make_ops, kind):
    ops = make_ops(BF16, deterministic=True, **H100)
    stack = quantised_stack(ops, [random_quantised(kind, 40, 512)])
    x, weight = torch.randn(300, 512).to(BF16), stack.only(None)
    whole = ops.linear(x, weight, wide=True)
    for rows in (1, 17, 40):
        part, ids = x[5 : 5 + rows], torch.zeros(rows, 1, dtype=torch.int32)
        assert torch.equal(ops.linear(part, weight, wide=True), whole[5 : 5 + rows])
        assert torch.equal(ops.expert_linear(part, stack, ids), whole[5 : 5 + rows].to(BF16))


@pytest.mark.parametrize("rows", [4, 6])
def test_a_row_that_is_not_finite_spoils_itself_alone(make_ops, rows):
    ops, x = make_ops(BF16), torch.randn(rows, 512).to(BF16)
    weight = quantised_stack(ops, [random_quantised("block_fp8", 8, 512)]).only(None)
    clean = ops.linear(x, weight)
    x[0, 40], x[1, 511], x[2] = torch.nan, torch.inf, 0
    out = ops.linear(x, weight)
    assert not out[:2].isfinite().any()
    assert not out[2].any()
    assert torch.equal(out[3:], clean[3:])
