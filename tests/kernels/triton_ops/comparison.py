"""How close a kernel must come to the reference."""

import torch
from torch.testing import assert_close

from splitserve.kernels.reference import TorchOps

ACTIVATION_DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# A few roundings of the dtype. Float32 allows for tensor cores, whose sums are truncated.
TOLERANCES = {torch.float32: 4e-5, torch.bfloat16: 2**-6, torch.float16: 2**-9}
reference = TorchOps()


def assert_near(actual, expected, dtype):
    """Relative to each element, or to the typical one where it is small."""
    tolerance = TOLERANCES[dtype]
    typical = float(expected.nan_to_num().square().mean().sqrt().nan_to_num())
    assert_close(actual.float(), expected, atol=tolerance * typical, rtol=tolerance, equal_nan=True)


def strided(rows, width, dtype):
    """Random activations, cut from wider ones that are NaN elsewhere."""
    return torch.full([rows, width + 5], torch.nan, dtype=dtype)[:, 2:-3].normal_()
