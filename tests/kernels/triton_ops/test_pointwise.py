import pytest
import torch
from torch.testing import assert_close

from splitserve.kernels.glu import SWIGLU
from tests.kernels.operands import int32
from tests.kernels.triton_ops.comparison import ACTIVATION_DTYPES, assert_near, reference, strided


@pytest.mark.parametrize("dtype", ACTIVATION_DTYPES)
@pytest.mark.parametrize("width", [3, 2500])
def test_activations_take_their_dtype_and_the_residual_stays_float32(make_ops, dtype, width):
    ops, x, gains = make_ops(dtype), strided(6, 2 * width, dtype), torch.randn(2 * width)
    residual = ops.embed(int32(range(6)), ops.pack(strided(6, 2 * width, dtype)), scale=1.1)
    expected_residual, weights = residual.clone(), torch.randn(2, 3)
    squares, span_gains = torch.rand(6, 2) + 1, gains.view(2, width)
    for op, arguments, expected_arguments in [
        ("add_norm", (x, residual, gains, 0.1), (x.float(), expected_residual, gains, 0.1)),
        ("glu", (x, SWIGLU), (x.float(), SWIGLU)),
        ("relu_squared", (x,), (x.float(),)),
        ("add", (x, x), (x.float(), x.float())),
        ("combine", (x, weights, x[:2]), (x.float(), weights, x[:2].float())),
        ("span_norm", (x, squares, span_gains, 0.1, 2), (x.float(), squares, span_gains, 0.1, 2)),
    ]:
        out = getattr(ops, op)(*arguments)
        assert out.dtype == dtype
        assert_near(out, getattr(reference, op)(*expected_arguments), dtype)
    assert_close(residual, expected_residual, atol=0, rtol=0)
    for kept in (x, residual):
        assert_close(ops.take_rows(kept, int32([5, 0])), kept[[5, 0]], atol=0, rtol=0)
