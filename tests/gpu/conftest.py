"""`device` is a GPU under `-m gpu`. Under `-m slow` the CPU stands in, to keep the tests sound."""

import pytest
import torch

NEEDS_A_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(
    params=[
        pytest.param("cuda", marks=[pytest.mark.gpu, NEEDS_A_GPU]),
        pytest.param("cpu", marks=pytest.mark.slow),
    ]
)
def device(request):
    return request.param
