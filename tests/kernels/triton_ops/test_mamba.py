import pytest
import torch

from tests.kernels import test_mamba
from tests.kernels.test_mamba import SHAPES, Mixer
from tests.kernels.triton_ops.comparison import assert_near, reference

BF16, FP32 = torch.bfloat16, torch.float32
STEPS = {
    # Targets inside a chunk, on adjacent rows, at a chunk's end, and not on the last row.
    "chunks": [
        (0, [-1] * 40 + [3, 4] + [-1] * 63 + [5] + [-1] * 30),
        (1, [1]),
        (-1, []),
        (-1, [-1] * 8 + [6]),
    ],
    "swap": [(0, [-1] * 19 + [1]), (1, [-1] * 9 + [0]), (0, [-1, 2])],
    "decode": [(0, [1]), (1, [0]), (2, []), (-1, [3]), (2, [2]), (0, [-1])],
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [(FP32, SHAPES[0]), (FP32, SHAPES[1]), (BF16, (2, 64, 1, 128, 4)), (torch.float16, SHAPES[2])],
    ids=str,
)
def test_outputs_and_slots_match_the_reference(make_ops, step, dtype, shape):
    mixer, sequences = Mixer(*shape), STEPS[step]
    mixer.scan.a.mul_(0.05)  # so that a state lasts for longer than a chunk
    first = mixer.inputs(9)
    inputs = mixer.inputs(sum(len(targets) for _, targets in sequences)).to(dtype)
    results = []
    for backend, rows in [(make_ops(dtype), inputs), (reference, inputs.float())]:
        _, state = mixer.pool()
        mixer.run(reference, first, state, [(-1, [0]), (-1, [-1, 1]), (-1, [-1] * 5 + [2])])
        mixed, y, squares = mixer.run(backend, rows, state, sequences, 3, step == "decode")
        assert_near(squares, y.float().unflatten(1, (shape[0], -1)).square().sum(dim=2), dtype)
        results.append((mixed, y, state.ssm, state.conv_x, state.conv_bc))
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, dtype)


def test_a_target_beyond_the_first_thousand_rows(ops):
    mixer = Mixer(1, 8, 1, 3, 2)
    sequences = [(-1, [-1] * 1100 + [0] + [-1] * 9 + [1])]
    inputs, (memory, state), (expected, twin) = mixer.inputs(1111), mixer.pool(), mixer.pool()
    mixer.run(ops, inputs, state, sequences)
    mixer.run(reference, inputs, twin, sequences)
    assert_near(memory, expected, FP32)


@pytest.mark.parametrize("column", [30, 60, -1], ids=["x", "b", "dt"])
def test_a_nan_inside_a_chunk_spoils_neither_earlier_rows_nor_other_sequences(ops, column):
    mixer = Mixer(*SHAPES[0])
    inputs, (_, state) = mixer.inputs(30), mixer.pool()
    inputs[9, column] = torch.nan
    _, y, _ = mixer.run(ops, inputs, state, [(-1, [-1, 0] + [-1] * 17 + [1]), (-1, [-1] * 9 + [2])])
    assert y.isnan().any(dim=1).nonzero().flatten().tolist() == list(range(9, 20))
    assert state.ssm[[0, 2]].isfinite().all()
    assert state.ssm[1].isnan().any()


@pytest.mark.parametrize("shape", SHAPES[:2], ids=str)
def test_deterministic_chunks_in_any_batch_give_the_same_bits(invariant, shape):
    test_mamba.test_any_chunks_in_any_batch_give_the_same_bits(invariant, shape)


def test_deterministic_decode_steps_equal_a_prefill(make_ops):
    ops, mixer = make_ops(BF16, deterministic=True), Mixer(*SHAPES[2])
    inputs, (_, state) = mixer.inputs(10).to(BF16), mixer.pool()
    _, whole, _ = mixer.run(ops, inputs, state, [(-1, [-1] * 9 + [0])])
    for row in range(10):
        step = [(1 if row else -1, [1])]
        _, y, _ = mixer.run(ops, inputs[row : row + 1], state, step, decode_only=True)
        assert torch.equal(y[0], whole[row])
    assert torch.equal(state.ssm[0], state.ssm[1])
