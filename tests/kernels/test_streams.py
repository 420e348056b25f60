"""The ops of hyper-connections."""

import pytest
import torch
from torch.testing import assert_close

from splitserve.kernels.ops import HyperWeights
from splitserve.kernels.reference import TorchOps
from tests.kernels.operands import strided

reference = TorchOps()


@pytest.mark.parametrize(("n", "width", "iterations"), [(4, 600, 20), (3, 21, 1), (1, 5, 2)])
def test_streams_are_read_and_written_as_in_the_reference(ops, n, width, iterations):
    mixes = 2 * n + n * n
    streams, logits, output = strided(3, n * width), strided(3, mixes), strided(3, width)
    weights = HyperWeights(n, torch.randn(mixes), torch.randn(mixes), iterations, 1e-3, 0.1)
    mixed, mixing = ops.read_streams(streams, logits, weights)
    assert_close((mixed, mixing), reference.read_streams(streams, logits, weights))
    assert_close(mixing[:, n:].view(3, n, n).sum(dim=1), torch.ones(3, n), atol=0.02, rtol=0)

    last = HyperWeights(n, weights.scales[:n], weights.biases[:n], iterations, 1e-3, 0.1)
    assert torch.equal(ops.read_streams(streams[1:], logits[1:, :n], last)[0], mixed[1:])

    expected = streams.clone()
    reference.write_streams(expected, output, mixing)
    ops.write_streams(streams, output, mixing)
    assert_close(streams, expected)
