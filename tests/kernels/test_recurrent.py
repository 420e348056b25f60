import itertools
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from splitserve.kernels.ops import Batch, DeltaWeights, RecurrentState, ScanWeights
from splitserve.kernels.reference import TorchOps
from tests.kernels.operands import int32, padded, strided, with_nan_rows

reference = TorchOps()
# heads, head_dim, groups, state_size, taps
SHAPES = [(6, 5, 3, 7, 4), (2, 119, 1, 18, 2), (4, 64, 2, 32, 5), (1, 8, 1, 3, 1)]


class Mixer:
    """Mamba with random weights. Its slots lie interleaved in one pool, and start as NaN."""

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
        return memory, RecurrentState(ssm[:, :, 1], x[:, :, 1], bc[:, :groups], head_dim)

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
        outputs = self.compute(backend, state, batch, *inputs.split(self.widths, dim=1))
        return tuple(output[: starts[-1]] for output in outputs)

    def compute(self, backend, state, batch, gate, xbc, dt):
        mixed = backend.causal_conv(xbc, state, batch, *self.conv)
        return mixed, *backend.scan(mixed, dt, gate, state, batch, self.scan)


class DeltaNet(Mixer):
    def __init__(self, heads, head_dim, *shape):
        super().__init__(heads, head_dim, *shape)
        self.widths.append(heads)
        self.delta = DeltaWeights(
            self.scan.dt_bias, self.scan.a, torch.rand(heads, head_dim) + 0.5, 0.01
        )

    def compute(self, backend, state, batch, gate, vkq, dt, beta):
        mixed = backend.causal_conv(vkq, state, batch, *self.conv)
        return mixed, backend.delta_rule(mixed, dt, beta, gate, state, batch, self.delta)


class KimiDelta(DeltaNet):
    def __init__(self, heads, head_dim, groups, state_size, taps):
        super().__init__(heads, head_dim, groups, state_size, taps)
        self.widths[2] = heads * state_size
        self.delta = replace(self.delta, dt_bias=3 * torch.randn(self.widths[2]), sigmoid_gate=True)


class ShortConv(Mixer):
    def __init__(self, heads, head_dim, taps):
        super().__init__(heads, head_dim, 0, 0, taps)
        self.widths = [heads * head_dim] * 3

    def pool(self):
        memory, state = super().pool()
        return memory, RecurrentState.of_conv(state.conv_x, state.head_dim)

    def compute(self, backend, state, batch, x, *gates):
        return [backend.causal_conv(x, state, batch, *self.conv, gates)]


def mixers(kind, shapes):
    return [pytest.param(partial(kind, *shape), id=f"{kind.__name__}{shape}") for shape in shapes]


MAMBAS = mixers(Mixer, SHAPES)
OTHERS = mixers(DeltaNet, [(4, 5, 2, 7, 4), (2, 119, 1, 18, 2)]) + mixers(ShortConv, [(3, 21, 3)])
OTHERS += mixers(KimiDelta, [(2, 21, 2, 19, 4)])
SMALL_OTHERS = mixers(DeltaNet, [(1, 5, 1, 7, 2)]) + mixers(ShortConv, [(2, 3, 3)])
STEPS = {
    "snapshots": [
        (0, [0]), (-1, [-1, 3]), (1, [-1] * 6 + [4] + [-1] * 9 + [5]), (1, [-1, -1]), (2, [])],
    "sources-overwritten": [(0, [0]), (0, [-1, 3]), (1, [2]), (-1, [4]), (2, [-1, 1])],
    "none": [],
}  # fmt: skip


@pytest.mark.parametrize("make", MAMBAS)
@pytest.mark.parametrize("step", STEPS)
def test_outputs_and_slots_match_the_reference(ops, make, step):
    mixer, sequences = make(), STEPS[step]
    first, second = mixer.inputs(9), mixer.inputs(sum(len(rows) for _, rows in sequences))
    results = []
    for backend in (ops, reference):
        memory, state = mixer.pool()
        mixer.run(backend, first, state, [(-1, [0]), (-1, [-1, 1]), (-1, [-1] * 5 + [2])])
        results.append((mixer.run(backend, second, state, sequences), memory))
    (outputs, memory), (expected, expected_memory) = results
    assert_close(outputs, expected, atol=1e-4, rtol=1e-4)
    assert_close(memory, expected_memory, atol=1e-5, rtol=1e-5, equal_nan=True)


@pytest.mark.parametrize("make", OTHERS)
@pytest.mark.parametrize("step", STEPS)
def test_the_other_mixers_match_the_reference(ops, make, step):
    test_outputs_and_slots_match_the_reference(ops, make, step)


@pytest.mark.parametrize("make", MAMBAS + OTHERS)
def test_any_chunks_in_any_batch_give_the_same_bits(ops, make):
    mixer = make()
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


@pytest.mark.parametrize("kind", [Mixer, DeltaNet])
@pytest.mark.parametrize("column", [30, -1], ids=["x", "last"])
def test_a_nan_spoils_neither_earlier_rows_nor_other_sequences(ops, kind, column):
    mixer = kind(*SHAPES[0])
    inputs, (_, state) = mixer.inputs(7), mixer.pool()
    inputs[2, column] = torch.nan
    y = mixer.run(ops, inputs, state, [(-1, [-1, 0, -1, 1]), (-1, [-1, -1, 2])])[1]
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
