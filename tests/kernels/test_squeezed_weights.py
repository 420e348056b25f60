"""A bfloat16 matrix in 12 bits a value gives the bits that it gives in 16."""

import pytest
import torch

from splitserve.kernels.native import NativeOps
from splitserve.kernels.native.weights import SqueezedWeight


def both_ways(ops, weight, bias=None):
    return [NativeOps(ops._library, squeezes).pack(weight, bias) for squeezes in (True, False)]


def with_misfits(outputs, inputs, values):
    weight = torch.randn(outputs, inputs).bfloat16()
    places = torch.randperm(weight.numel())[: 8 * len(values)]
    weight.view(-1)[places] = torch.tensor(values).bfloat16().repeat(8)
    weight[0, 0] = weight[-1, -1] = values[0]
    return weight


@pytest.mark.parametrize(("outputs", "inputs"), [(192, 1301), (601, 66)])
@pytest.mark.parametrize("rows", [1, 5, 13, 300])
def test_a_product_is_the_same_to_the_bit(ops, outputs, inputs, rows):
    weight = with_misfits(outputs, inputs, [1e-12, 0, -3e9, -1e-7])
    squeezed, plain = both_ways(ops, weight, torch.randn(outputs))
    assert isinstance(squeezed, SqueezedWeight)
    assert squeezed.data.nbytes + squeezed.misfits.nbytes < 0.78 * plain.data.nbytes
    x = torch.randn(rows, inputs)
    assert torch.equal(ops.linear(x, squeezed), ops.linear(x, plain))


@pytest.mark.parametrize("scale", [1e-38, 1, 1e37])
def test_every_value_comes_back(ops, scale):
    weight = with_misfits(128, 259, [-0.0, float("inf"), 1e-40, -1e30, 1e-9]) * scale
    squeezed, _ = both_ways(ops, weight)
    assert isinstance(squeezed, SqueezedWeight)
    rows = ops.embed(torch.arange(128, dtype=torch.int32), squeezed)
    assert torch.equal(rows.view(torch.int32), weight.float().view(torch.int32))


def test_a_pruned_matrix_is_left_as_it_is(ops):
    weight = (torch.randn(64, 64) * (torch.rand(64, 64) < 0.5)).bfloat16()
    assert not isinstance(both_ways(ops, weight)[0], SqueezedWeight)
