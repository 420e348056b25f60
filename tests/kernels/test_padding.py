"""Padding rows and sequences change no bit of a real row, a page or a state."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close

from splitserve.kernels.ops import Routing
from splitserve.kernels.reference import TorchOps
from tests.kernels.operands import Cache, padded, rotations, stack_of, with_nan_rows
from tests.kernels.test_recurrent import MAMBAS, SMALL_OTHERS

STEPS = {
    "mixed": [(0, 0, 20), (1, 0, 1), (2, 0, 3)],
    "decode": [(0, 0, 1), (1, 0, 1)],
    "only-padding": [],
}


def assert_same(actual, expected):
    assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_padding_changes_no_bit_of_attention(ops, step, dtype):
    cache, table = Cache([20, 1, 3], 2, 8, block_size=3, dtype=dtype), rotations(20, 8)
    batch = dataclasses.replace(cache.batch(STEPS[step]), decode_only=step == "decode")
    rows, qkv = len(batch.slots), torch.randn(len(batch.slots), 10 * 8)

    def attend(backend, qkv, batch):
        twin = cache.twin()
        queries = backend.rope_append(qkv, twin.pages, batch, table, None)
        return backend.attention(queries, twin.pages, batch, 0.3, None)[:rows], twin.memory

    for backend in (ops, TorchOps()):
        with_padding = attend(backend, with_nan_rows(qkv, 5), padded(batch, 5, 2))
        assert_same(with_padding, attend(backend, qkv, batch))


@pytest.mark.parametrize(
    "sequences", [[(-1, [-1] * 11 + [0]), (-1, [1])], [(-1, [0]), (-1, [1])], []], ids=STEPS
)
@pytest.mark.parametrize("make", MAMBAS[:1] + SMALL_OTHERS)
def test_padding_changes_no_bit_of_a_recurrent_mixer(ops, make, sequences):
    mixer = make()
    inputs = mixer.inputs(sum(len(targets) for _, targets in sequences))
    results = []
    for padding in (0, 5):
        memory, state = mixer.pool()
        decode_only = len(inputs) == len(sequences)
        results.append((mixer.run(ops, inputs, state, sequences, padding, decode_only), memory))
    assert_same(*results)


def test_padding_reaches_no_expert(ops):
    x, stack = torch.randn(4, 8), stack_of(ops, torch.randn(6, 5, 8))
    batch = Cache([4], 1, 8, block_size=4, dtype=torch.float32).batch([(0, 0, 4)])

    def mix(x, slots):
        ids, weights = ops.route(x[:, :6], Routing(2, "softmax", True), slots)
        return ops.combine(ops.expert_linear(x, stack, ids), weights)

    expected = torch.cat([mix(x, batch.slots), torch.zeros(3, 5)])
    assert_same(mix(with_nan_rows(x, 3), padded(batch, 3, 0).slots), expected)
