import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from splitserve.kernels.glu import GEGLU, SWIGLU, Glu
from splitserve.kernels.reference import TorchOps
from tests.kernels.operands import strided

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
reference = TorchOps()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 1, 1), (2, 70, 33), (7, 129, 64), (53, 65, 3203)]
)
def test_linear_matches_the_reference(ops, build, dtype, rows, outputs, inputs):
    weight, bias = (torch.randn(outputs, inputs) * inputs**-0.5).to(dtype), torch.randn(outputs)
    x = torch.full((rows, inputs + 3), torch.nan)[:, :inputs].normal_()
    rounds_inputs = build.endswith("bf16") and dtype == torch.bfloat16
    expected = reference.linear(
        x.bfloat16().float() if rounds_inputs else x, reference.pack(weight.float(), bias)
    )
    assert_close(ops.linear(x, ops.pack(weight, bias)), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_is_bit_identical_in_any_batch(ops, dtype):
    weight, x = ops.pack(torch.randn(130, 1601).to(dtype)), torch.randn(100, 1601)
    whole = ops.linear(x, weight)
    for rows in [*range(1, 14), 16, 49]:
        assert torch.equal(ops.linear(x[5 : 5 + rows], weight), whole[5 : 5 + rows]), rows


@pytest.mark.parametrize("dtype", DTYPES)
def test_embeddings_come_out_of_a_packed_weight_exactly(ops, dtype):
    table, ids = torch.randn(77, 37).to(dtype), torch.tensor([76, 0, 17, 17], dtype=torch.int32)
    assert torch.equal(ops.embed(ids, ops.pack(table)), table[ids].float())


def test_ids_outside_a_slice_of_the_vocabulary_embed_as_zeros(ops):
    table, ids = torch.randn(7, 19), torch.tensor([0, 99, 100, 106, 107, 5000], dtype=torch.int32)
    expected = torch.zeros(6, 19)
    expected[2], expected[3] = 12 * table[0], 12 * table[6]
    for backend in (ops, reference):
        assert torch.equal(backend.embed(ids, backend.pack(table), first=100, scale=12), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_widens_exactly(ops, dtype):
    table = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(256, 256)
    widened = ops.embed(torch.arange(256, dtype=torch.int32), ops.pack(table))
    assert_close(widened, table.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("width", [3, 64, 577])
@pytest.mark.parametrize("adds", [False, True])
def test_add_norm_matches_the_reference(ops, width, adds):
    x = strided(5, width) if adds else None
    residual, weight = strided(5, width), torch.randn(width)
    expected_residual = residual.clone()
    expected = reference.add_norm(x, expected_residual, weight, 1e-2, 0.22, sum_scale=0.7)
    assert_close(ops.add_norm(x, residual, weight, 1e-2, 0.22, sum_scale=0.7), expected)
    assert torch.equal(residual, expected_residual)


@pytest.mark.parametrize("width", [3, 577])
def test_layer_norm_and_gelu_match_the_reference(ops, width):
    x, weight, bias = strided(5, width) * 3 + 1, torch.randn(width), torch.randn(width)
    expected = reference.add_norm(None, x, weight, 1e-2, bias=bias)
    assert_close(ops.add_norm(None, x, weight, 1e-2, bias=bias), expected)
    for exact in (False, True):
        assert_close(ops.gelu(x, exact), reference.gelu(x, exact))


def _clamped(gate, value):
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (value.clamp(-7, 7) + 1)


@pytest.mark.parametrize("width", [1, 101])
@pytest.mark.parametrize(
    ("unit", "formula"),
    [
        (SWIGLU, lambda gate, value: functional.silu(gate) * value),
        (GEGLU, lambda gate, value: functional.gelu(gate, approximate="tanh") * value),
        (Glu(slope=1.702, limit=7, offset=1), _clamped),
    ],
)
def test_gated_units_match_their_formulas_out_to_extremes_and_keep_nan(ops, unit, formula, width):
    x = strided(6, 2 * width).mul_(torch.tensor([[0], [1], [30], [1e4], [1], [1]]))
    x[4, 0] = x[5, -1] = torch.nan
    expected = formula(*x.double().chunk(2, dim=1)).float()
    for backend in (ops, reference):
        assert_close(backend.glu(x, unit), expected, atol=1e-12, rtol=2e-5, equal_nan=True)


@pytest.mark.parametrize("rows", [0, 4])
def test_relu_squared_and_add_are_exact_and_keep_nan(ops, rows):
    x, y = strided(rows, 37), strided(rows, 37)
    x[:, 36] = torch.nan
    assert_close(ops.relu_squared(x), reference.relu_squared(x), atol=0, rtol=0, equal_nan=True)
    assert_close(ops.add(x, y), reference.add(x, y), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [0, 4])
def test_gates_caps_and_squares_match_the_reference_out_to_extremes(ops, rows):
    x, y = strided(rows, 111), strided(rows, 111)
    y *= torch.tensor([[0], [1], [30], [1e4]])[:rows]
    y[:, 110] = torch.nan
    assert_close(ops.sigmoid_gate(x, y), reference.sigmoid_gate(x, y), equal_nan=True)
    assert_close(ops.soft_cap(y, 30), reference.soft_cap(y, 30), equal_nan=True)
    assert_close(ops.head_squares(x, 37), reference.head_squares(x, 37))


@pytest.mark.parametrize("indices", [[], [4, 0, 4]])
def test_take_rows(ops, indices):
    x, indices = torch.randn(5, 20)[:, :13], torch.tensor(indices, dtype=torch.int32)
    assert torch.equal(ops.take_rows(x, indices), reference.take_rows(x, indices))
