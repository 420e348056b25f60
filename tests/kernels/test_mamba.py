import itertools

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from splitserve.kernels.ops import Batch, MambaState, ScanWeights
from splitserve.kernels.reference import TorchOps
from tests.kernels.operands import int32, padded, strided, with_nan_rows

reference = TorchOps()
# heads, head_dim, groups, state_size, taps
SHAPES = [(6, 5, 3, 7, 4), (2, 119, 1, 18, 2), (4, 64, 2, 32, 5), (1, 8, 1, 3, 1)]


class Mixer:
    """Random weights, and slots that lie interleaved in one pool and are NaN until written."""

    def __init__(self, heads, head_dim, groups, state_size, taps):
        self.shape = heads, head_dim, groups, state_size, taps
        channels = heads * head_dim + 2 * groups * state_size
        self.widths = [heads * head_dim, channels, heads]
        self.conv = torch.randn(taps, channels) / 2, torch.randn(channels) if taps > 2 else None
        self.scan = ScanWeights(
            torch.randn(heads), -torch.rand(heads), torch.randn(heads), (0.2, 2)
        )

    def inputs(self, rows):
        return strided(rows, sum(self.widths))

    def pool(self):
        heads, head_dim, groups, state_size, taps = self.shape
        sizes = [head_dim * state_size, (taps - 1) * head_dim, (taps - 1) * state_size, 3]
        memory = torch.full([8, heads, 2, sum(sizes)], torch.nan)
        ssm, x, bc, _ = memory.split(sizes, dim=3)
        return memory, MambaState(ssm[:, :, 1], x[:, :, 1], bc[:, :groups], head_dim)

    def run(self, backend, inputs, state, sequences, padding=0, decode_only=False):
        """From a (source, each row's target) pair for each sequence."""
        sources, targets = zip(*sequences, strict=True) if sequences else ([], [])
        starts, unused = [0, *itertools.accumulate(map(len, targets))], int32([])
        batch = Batch(
            unused,
            unused,
            int32(starts),
            unused,
            unused,
            int32(sources),
            int32([*itertools.chain(*targets)]),
            decode_only,
        )
        if padding:
            batch, inputs = padded(batch, padding, 2), with_nan_rows(inputs, padding)
        gate, xbc, dt = inputs.split(self.widths, dim=1)
        mixed = backend.causal_conv(xbc, state, batch, *self.conv)
        outputs = mixed, *backend.scan(mixed, dt, gate, state, batch, self.scan)
        return tuple(output[: starts[-1]] for output in outputs)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    "sequences",
    [
        [(0, [0]), (-1, [-1, 3]), (1, [-1] * 6 + [4] + [-1] * 9 + [5]), (1, [-1, -1]), (2, [])],
        [(0, [0]), (0, [-1, 3]), (1, [2]), (-1, [4]), (2, [-1, 1])],
        [],
    ],
    ids=["checkpoints", "sources-overwritten", "none"],
)
def test_outputs_and_slots_match_the_reference(ops, shape, sequences):
    mixer = Mixer(*shape)
    first, second = mixer.inputs(9), mixer.inputs(sum(len(rows) for _, rows in sequences))
    results = []
    for backend in (ops, reference):
        memory, state = mixer.pool()
        mixer.run(backend, first, state, [(-1, [0]), (-1, [-1, 1]), (-1, [-1] * 5 + [2])])
        results.append((mixer.run(backend, second, state, sequences), memory))
    (outputs, memory), (expected, expected_memory) = results
    assert_close(outputs, expected, atol=1e-4, rtol=1e-4)
    assert_close(memory, expected_memory, atol=1e-5, rtol=1e-5, equal_nan=True)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_any_chunks_in_any_batch_give_the_same_bits(ops, shape):
    mixer = Mixer(*shape)
    inputs, (memory, state) = mixer.inputs(12), mixer.pool()
    whole = mixer.run(ops, inputs, state, [(-1, [-1] * 4 + [0] + [-1] * 6 + [1])])
    for start, stop in itertools.pairwise([0, 1, 2, 3, 5, 6, 12]):
        rows = torch.cat([mixer.inputs(2), inputs[start:stop]])
        chunk = (2 if start else -1, [-1] * (stop - start - 1) + [2])
        outputs = mixer.run(ops, rows, state, [(0, [-1, 3]), chunk])
        assert all(torch.equal(a[2:], b[start:stop]) for a, b in zip(outputs, whole, strict=True))
        if stop in (5, 12):
            assert_close(memory[2], memory[int(stop == 12)], atol=0, rtol=0, equal_nan=True)


def test_the_state_is_stored_in_the_documented_order(ops):
    mixer = Mixer(heads=2, head_dim=3, groups=1, state_size=5, taps=3)
    inputs, (_, state) = mixer.inputs(2), mixer.pool()
    mixed, _, _ = mixer.run(ops, inputs, state, [(-1, [0, 1])])
    _, xbc, dt = inputs.split(mixer.widths, dim=1)
    assert torch.equal(state.conv_x[1, 1], xbc[:, 3:6].flatten())
    assert torch.equal(state.conv_bc[1, 0, 1], xbc[:, 11:].flatten())
    step = functional.softplus(dt[0, 1] + mixer.scan.dt_bias[1]).clamp(0.2, 2)
    assert_close(state.ssm[0, 1], torch.outer(mixed[0, 6:11], step * mixed[0, 3:6]).flatten())


@pytest.mark.parametrize("column", [30, -1], ids=["x", "dt"])
def test_a_nan_spoils_neither_earlier_rows_nor_other_sequences(ops, column):
    mixer = Mixer(*SHAPES[0])
    inputs, (_, state) = mixer.inputs(7), mixer.pool()
    inputs[2, column] = torch.nan
    _, y, _ = mixer.run(ops, inputs, state, [(-1, [-1, 0, -1, 1]), (-1, [-1, -1, 2])])
    assert y.isnan().any(dim=1).nonzero().flatten().tolist() == [2, 3]
    assert state.ssm[[0, 2]].isfinite().all()


@pytest.mark.parametrize("span", [1, 3, 12])
@pytest.mark.parametrize("rows", [0, 5])
def test_a_norm_split_across_ranks_gives_the_same_bits(ops, span, rows):
    y, weight, squares = strided(rows, 12 * 7), torch.randn(12, 7), strided(rows, 12)
    squares.copy_(y.unflatten(1, (12, 7)).square().sum(dim=2))
    spans = y.unflatten(1, (-1, span * 7))
    expected = functional.rms_norm(spans, [span * 7], eps=0.1).flatten(1) * weight.flatten()
    for backend in (ops, reference):
        whole = backend.span_norm(y, squares, weight, 0.1, span)
        assert_close(whole, expected)
        for first, stop in itertools.pairwise([0, 2, 7, 12]):
            columns = slice(first * 7, stop * 7)
            part = backend.span_norm(y[:, columns], squares, weight[first:stop], 0.1, span, first)
            assert torch.equal(part, whole[:, columns])
