import pytest
import torch
from torch.testing import assert_close

from splitserve.kernels.quantised import Factor, Quantised
from splitserve.kernels.quantisers import QUANTISERS
from splitserve.kernels.reference import TorchOps
from tests.kernels.operands import int32
from tests.support.quantised import (
    KINDS,
    in_act_order,
    on_the_grid,
    quantised_stack,
    random_quantised,
)

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def test_a_code_stands_for_its_level_times_the_scales_less_the_offsets():
    codes, one = torch.arange(256).byte()[None], (Factor(torch.ones(1, 1)),)
    finite = codes & 0x7F != 0x7F
    fp8 = Quantised("fp8", codes, one).dequantise()
    assert torch.equal(fp8[finite], codes.view(torch.float8_e4m3fn).float()[finite])
    fp4 = Quantised("fp4", codes[:, :16], one).dequantise()
    assert fp4.tolist() == [E2M1 + [-level for level in E2M1]]
    scales = Factor(torch.tensor([[2, -3]]).char(), 2), Factor(torch.tensor([[0.5]]))
    offsets = (Factor(torch.tensor([[10.0, 20.0]]), 2),)
    matrix = Quantised("int4", codes[:, 7:10], scales, offsets, zero=8)
    assert matrix.dequantise().tolist() == [[-11, -10, -21.5]]
    assert matrix.keep(1, 2).dequantise().tolist() == [[-10, -21.5]]


@pytest.mark.parametrize("inputs", [512, 200, 1])
def test_columns_in_act_order_keep_their_groups_factors(inputs):
    matrix, groups = random_quantised("awq", 3, 512), torch.randperm(512)[:inputs] // 128
    own = matrix.with_factors(lambda factor: factor, codes=matrix.codes[:, :inputs])
    scales, zeros, units = (factor.values.float()[:, groups] for factor in matrix.factors)
    regrouped = own.regroup(groups.numpy())
    assert torch.equal(regrouped.dequantise(), own.codes * scales - zeros * units)
    assert regrouped.kind == in_act_order(matrix, inputs).kind
    assert (regrouped.codes.shape[1] == 512) == (inputs == 512)


@pytest.mark.parametrize("kind", KINDS)
def test_every_product_is_that_of_the_dequantised_matrix(ops, kind):
    matrices, bias = [random_quantised(kind, 70, 603) for _ in range(3)], torch.randn(70)
    floats = torch.stack([matrix.dequantise() for matrix in matrices])
    x, ids = on_the_grid(50, 603), torch.randint(0, 3, [50, 2], dtype=torch.int32)
    chosen = torch.einsum("ri,rcoi->rco", x, floats[ids]).flatten(0, 1)
    rows = torch.cat([floats[1, [69, 0, 33]] * 3, torch.zeros(1, 603)])
    for backend in (ops, TorchOps()):
        weight = quantised_stack(backend, matrices[1:2]).only(bias)
        assert relative_error(backend.linear(x, weight), x @ floats[1].T + bias) < 2e-6
        assert torch.equal(backend.embed(int32([69, 0, 33, 70]), weight, scale=3), rows)
        stack = quantised_stack(backend, matrices)
        assert relative_error(backend.expert_linear(x, stack, ids), chosen) < 2e-6


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_is_bit_identical_in_any_batch(ops, kind):
    weight = quantised_stack(ops, [random_quantised(kind, 70, 544)]).only(None)
    x = torch.randn(60, 544)
    whole = ops.linear(x, weight)
    for rows in (1, 2, 3, 4, 5, 6, 7, 49):
        assert torch.equal(ops.linear(x[5 : 5 + rows], weight), whole[5 : 5 + rows])


@pytest.mark.parametrize("kind", ["q4_0", "q5_k", "q6_k", "awq", "w8a8", "mxfp4"])
def test_the_largest_codes_and_activations_do_not_overflow(ops, kind):
    matrix = random_quantised(kind, 2, 256)
    matrix.codes[0], matrix.codes[1] = 7 if kind == "mxfp4" else matrix.codes.max(), 0
    x = torch.tensor([1.0, -1.0]).repeat(4)[:, None].expand(-1, 256).contiguous()
    weight = quantised_stack(ops, [matrix]).only(None)
    for rows in (x[:2], x):
        assert relative_error(ops.linear(rows, weight), rows @ matrix.dequantise().T) < 2e-6


@pytest.mark.parametrize("kind", ["awq", "block_fp8"])
def test_each_expert_takes_its_inputs_in_its_own_order(ops, kind):
    matrices = [random_quantised(kind, 20, 384) for _ in range(2)]
    matrices = [
        in_act_order(matrix, 200) if kind == "awq" else matrix.keep(5 + 90 * n, 200)
        for n, matrix in enumerate(matrices)
    ]
    x, ids = torch.randn(9, 200), int32([[0, 1]] * 9)
    expected = torch.stack([x @ matrix.dequantise().T for matrix in matrices], 1).flatten(0, 1)
    for backend in (ops, TorchOps()):
        products = backend.expert_linear(x, quantised_stack(backend, matrices), ids)
        assert relative_error(products, expected) < 0.008  # 8 bits give about 0.005


def test_an_outlier_coarsens_only_its_own_block_of_its_own_row(ops):
    matrix, x = random_quantised("q4_0", 64, 256), torch.randn(2, 256)
    matrix.codes[:, :32], x[0, 3] = 8, 1e6
    products = ops.linear(x, quantised_stack(ops, [matrix]).only(None))
    assert relative_error(products, x @ matrix.dequantise().T) < 0.008


def test_a_row_that_is_not_finite_spoils_itself_alone(ops):
    weight = quantised_stack(ops, [random_quantised("q5_k", 8, 256)]).only(None)
    x = torch.randn(5, 256)
    x[0, 40], x[1, 255], x[2], x[3] = torch.nan, torch.inf, 0, 1e-40
    products = ops.linear(x, weight)
    assert products[:2].isnan().all()
    assert not products[2:4].any()
    assert torch.equal(products[4:], ops.linear(x[4:], weight))


def test_parts_are_put_side_by_side(ops):
    parts = [torch.randn(3, 70)[:, :37], torch.randn(3, 5)]
    assert torch.equal(ops.concatenate(parts), torch.cat(parts, dim=1))


# A step of a uniform quantiser leaves an error of step / 12 ** 0.5. 64 normal values span 4.7.
@pytest.mark.parametrize(
    ("name", "error"),
    [("int4", 0.093), ("int5", 0.046), ("int6", 0.023), ("int8", 0.008), ("fp8", 0.027)],
)
def test_a_quantiser_leaves_the_error_that_its_levels_imply(name, error):
    sizes = torch.logspace(-4, 2, 40)[:, None]
    matrix = (torch.randn(40, 1000) * sizes).bfloat16()
    matrix[7] = 0
    quantised = QUANTISERS[name](matrix)
    assert 0.8 * error < relative_error(quantised.dequantise() / sizes, matrix / sizes) < error
    assert not quantised.dequantise()[7].any()
    assert_close(QUANTISERS[name](matrix[3:4]).dequantise(), quantised.dequantise()[3:4])
