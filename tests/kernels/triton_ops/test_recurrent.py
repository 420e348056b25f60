import pytest
import torch

from tests.kernels import test_recurrent
from tests.kernels.test_recurrent import (
    MAMBAS,
    SHAPES,
    SMALL_OTHERS,
    DeltaNet,
    KimiDelta,
    Mixer,
    ShortConv,
)
from tests.kernels.triton_ops.comparison import TOLERANCES, assert_near, reference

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


def run_both(ops, mixer, step, dtype):
    """Pairs of what the ops and the reference give: the outputs, and then the slots."""
    mixer.scan.a.mul_(0.05)  # so that a state lasts for longer than a chunk
    first, sequences = mixer.inputs(9), STEPS[step]
    inputs = mixer.inputs(sum(len(targets) for _, targets in sequences)).to(dtype)
    results = []
    for backend, rows in [(ops, inputs), (reference, inputs.float())]:
        _, state = mixer.pool()
        mixer.run(reference, first, state, [(-1, [0]), (-1, [-1, 1]), (-1, [-1] * 5 + [2])])
        outputs = mixer.run(backend, rows, state, sequences, 3, step == "decode")
        results.append((*outputs, state.ssm, state.conv_x, state.conv_bc))
    return zip(*results, strict=True)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [(FP32, SHAPES[0]), (FP32, SHAPES[1]), (BF16, (2, 64, 1, 128, 4)), (torch.float16, SHAPES[2])],
    ids=str,
)
def test_outputs_and_slots_match_the_reference(make_ops, step, dtype, shape):
    mixed, (y, expected_y), (squares, _), *slots = run_both(
        make_ops(dtype), Mixer(*shape), step, dtype
    )
    for actual, expected in [mixed, (y, expected_y), *slots]:
        assert_near(actual, expected, dtype)
    assert_near(squares, y.float().unflatten(1, (shape[0], -1)).square().sum(dim=2), dtype)


@pytest.mark.parametrize(
    ("kind", "shape", "step", "dtype"),
    [
        (DeltaNet, (1, 64, 1, 128, 2), "chunks", BF16),
        (DeltaNet, (2, 21, 1, 18, 2), "swap", FP32),
        (KimiDelta, (2, 21, 2, 18, 2), "swap", FP32),
        (ShortConv, (3, 64, 3), "swap", BF16),
        pytest.param(DeltaNet, (4, 64, 2, 18, 4), "chunks", FP32, marks=pytest.mark.slow),
        pytest.param(DeltaNet, SHAPES[1], "swap", torch.float16, marks=pytest.mark.slow),
        pytest.param(DeltaNet, SHAPES[2], "decode", BF16, marks=pytest.mark.slow),
    ],
)
def test_the_other_mixers_match_the_reference(make_ops, kind, shape, step, dtype):
    """By rows and by heads' states. Rounding the inputs alone puts a few elements far out."""
    for actual, expected in run_both(make_ops(dtype), kind(*shape), step, dtype):
        assert torch.equal(actual.isnan(), expected.isnan())
        errors, sizes = (x.nan_to_num().norm(dim=-1) for x in (actual - expected, expected))
        assert (errors <= TOLERANCES[dtype] * sizes.clamp(min=sizes.mean())).all()


def test_a_chunk_that_repeats_one_key_and_never_decays(ops):
    """Its system is all ones, whose powers reach 1e17."""
    mixer = DeltaNet(1, 8, 1, 16, 2)
    mixer.delta.a.zero_()
    inputs, (_, state), (_, twin) = mixer.inputs(64), mixer.pool(), mixer.pool()
    inputs[:, 16:32], inputs[:, -1] = 1, 20
    actual = mixer.run(ops, inputs, state, [(-1, [-1] * 63 + [0])])[1]
    assert_near(actual, mixer.run(reference, inputs, twin, [(-1, [-1] * 63 + [0])])[1], FP32)


def test_a_target_beyond_the_first_thousand_rows(ops):
    mixer = Mixer(1, 8, 1, 3, 2)
    sequences = [(-1, [-1] * 1100 + [0] + [-1] * 9 + [1])]
    inputs, (memory, state), (expected, twin) = mixer.inputs(1111), mixer.pool(), mixer.pool()
    mixer.run(ops, inputs, state, sequences)
    mixer.run(reference, inputs, twin, sequences)
    assert_near(memory, expected, FP32)


@pytest.mark.parametrize("kind", [Mixer, DeltaNet])
@pytest.mark.parametrize("column", [5, 10, 24, -1], ids=["x", "b", "dt", "last"])
def test_a_nan_inside_a_chunk_spoils_neither_earlier_rows_nor_other_sequences(ops, kind, column):
    mixer = kind(1, 5, 1, 7, 4)
    inputs, (_, state) = mixer.inputs(30), mixer.pool()
    inputs[9, column] = torch.nan
    y = mixer.run(ops, inputs, state, [(-1, [-1, 0] + [-1] * 17 + [1]), (-1, [-1] * 9 + [2])])[1]
    assert y.isnan().any(dim=1).nonzero().flatten().tolist() == list(range(9, 20))
    assert state.ssm[[0, 2]].isfinite().all()
    assert state.ssm[1].isnan().any()


@pytest.mark.parametrize("make", MAMBAS[:2] + SMALL_OTHERS)
def test_deterministic_chunks_in_any_batch_give_the_same_bits(invariant, make):
    test_recurrent.test_any_chunks_in_any_batch_give_the_same_bits(invariant, make)


@pytest.mark.parametrize(("kind", "shape"), [(Mixer, SHAPES[2]), (DeltaNet, (1, 32, 1, 32, 2))])
def test_deterministic_decode_steps_equal_a_prefill(make_ops, kind, shape):
    ops, mixer = make_ops(BF16, deterministic=True), kind(*shape)
    inputs, (_, state) = mixer.inputs(10).to(BF16), mixer.pool()
    whole = mixer.run(ops, inputs, state, [(-1, [-1] * 9 + [0])])[1]
    for row in range(10):
        step = [(1 if row else -1, [1])]
        y = mixer.run(ops, inputs[row : row + 1], state, step, decode_only=True)[1]
        assert torch.equal(y[0], whole[row])
    assert torch.equal(state.ssm[0], state.ssm[1])
