import torch
from torch.testing import assert_close

from splitserve.kernels.reference import TorchOps
from tests.kernels.operands import int32, on_the_int8_grid, stack_of

reference = TorchOps()


def test_every_product_uses_each_outputs_own_scale(ops):
    matrices, bias = on_the_int8_grid(3, 70, 1603), torch.randn(70)
    x, ids = torch.randn(50, 1603) / 8, torch.randint(0, 3, [50, 2], dtype=torch.int32)
    heads, rows = torch.randn(5, 3 * 1603) / 8, int32([69, 0, 33, 70])

    def products(backend, dtype):
        weight, stack = backend.pack(matrices[1], bias, dtype), stack_of(backend, matrices, dtype)
        assert weight.data.dtype == stack.data.dtype == dtype
        return [
            backend.linear(x, weight),
            backend.embed(rows, weight, scale=3),
            backend.expert_linear(x, stack, ids),
            backend.head_linear(heads, stack),
        ]

    for backend in (ops, reference):
        expected = products(reference, torch.float32)
        assert_close(products(backend, torch.int8), expected, atol=2e-5, rtol=1e-5)


def test_a_value_is_rounded_to_the_nearest_step_of_its_row(ops):
    matrix = (torch.randn(40, 90) * torch.logspace(-4, 2, 40)[:, None]).bfloat16()
    stored = ops.embed(int32(range(40)), ops.pack(matrix, dtype=torch.int8))
    steps = matrix.float().abs().amax(dim=1, keepdim=True) / 127
    assert 0.45 < ((stored - matrix) / steps).abs().max() <= 0.5001


def test_a_row_is_bit_identical_in_any_batch(ops):
    weight, x = ops.pack(torch.randn(130, 1601), dtype=torch.int8), torch.randn(100, 1601)
    whole = ops.linear(x, weight)
    for rows in (1, 2, 5, 7, 49):
        assert torch.equal(ops.linear(x[5 : 5 + rows], weight), whole[5 : 5 + rows])
