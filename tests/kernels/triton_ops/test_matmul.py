import pytest
import torch

from tests.kernels.operands import stack_of
from tests.kernels.triton_ops.comparison import ACTIVATION_DTYPES, assert_near, reference, strided

BF16, FP32 = torch.bfloat16, torch.float32


def matrices(*shape, dtype):
    return (torch.randn(shape) * shape[-1] ** -0.5).to(dtype)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("dtype", "weight_dtype"),
    [*zip(*[ACTIVATION_DTYPES] * 2, strict=True), (BF16, FP32), (FP32, BF16)],
    ids=str,
)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(0, 5, 4), (1, 1, 1), (20, 70, 256), (1200, 300, 67)]
)
def test_linear_matches_the_reference(
    make_ops, deterministic, dtype, weight_dtype, rows, outputs, inputs
):
    ops, x = make_ops(dtype, deterministic), strided(rows, inputs, dtype)
    weight = matrices(outputs, inputs, dtype=weight_dtype)
    bias = torch.randn(outputs).to(weight_dtype)
    expected = reference.linear(x.float(), reference.pack(weight.float(), bias))
    for wide, out_dtype in [(False, dtype), (True, FP32)]:
        out = ops.linear(x, ops.pack(weight, bias), wide)
        assert out.dtype == out_dtype
        assert_near(out, expected, out_dtype)


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("rows", [0, 1, 53])
def test_head_linear_reads_the_start_of_each_head(make_ops, dtype, rows):
    ops, stack, x = make_ops(dtype), matrices(3, 67, 9, dtype=dtype), strided(rows, 3 * 13, dtype)
    x.unflatten(1, (3, 13))[..., 9:] = torch.nan
    expected = reference.head_linear(x.float(), stack_of(reference, stack.float()))
    assert_near(ops.head_linear(x, stack_of(ops, stack)), expected, dtype)


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("row_per_id", [False, True])
@pytest.mark.parametrize(
    ("rows", "experts"), [(0, 5), (1, 5), (2, 29), (5, 0), (11, 5), (45, 5), (800, 3)]
)
def test_expert_linear_matches_the_reference(make_ops, dtype, row_per_id, rows, experts):
    ops, stack = make_ops(dtype), matrices(experts, 131, 37, dtype=dtype)
    ids = torch.randint(-1, experts + 4, [rows, 4], dtype=torch.int32)[:, :3]
    ids[ids == 3] = 2  # one expert is crowded and one is idle
    x = strided(rows * (3 if row_per_id else 1), 37, dtype)
    if row_per_id:
        x[(ids.flatten() < 2) | (ids.flatten() >= 2 + experts)] = torch.nan
    expected = reference.expert_linear(x.float(), stack_of(reference, stack.float()), ids, first=2)
    assert_near(ops.expert_linear(x, stack_of(ops, stack), ids, first=2), expected, dtype)


def test_a_layers_two_products_share_one_sort(make_ops):
    ops, stacks = make_ops(BF16), [matrices(5, *shape, dtype=BF16) for shape in [(9, 7), (7, 9)]]
    ids, plans = torch.randint(-1, 7, [11, 3], dtype=torch.int32), {}
    shared = alone = strided(11, 7, BF16)
    for stack in stacks:
        shared = ops.expert_linear(shared, stack_of(ops, stack), ids, 1, plans)
    assert len(ops.launched("sort_pairs")) == 1
    for stack in stacks:
        alone = ops.expert_linear(alone, stack_of(ops, stack), ids, 1)
    assert torch.equal(shared, alone)


def test_the_routing_map_has_room_when_every_run_just_overflows_a_tile(make_ops):
    ops, stack = make_ops(deterministic=True), matrices(3, 5, 8, dtype=FP32)
    ids, x = torch.arange(4, dtype=torch.int32).repeat(129)[:, None], torch.randn(516, 8)
    expected = reference.expert_linear(x, stack_of(reference, stack), ids)
    assert_near(ops.expert_linear(x, stack_of(ops, stack), ids), expected, FP32)


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_a_deterministic_row_has_the_same_bits_in_any_batch_and_as_an_expert(make_ops, dtype):
    ops, stack = make_ops(dtype, deterministic=True), matrices(2, 70, 330, dtype=dtype)
    x, weight = torch.randn(600, 330).to(dtype), ops.pack(stack[1])
    whole = ops.linear(x, weight)
    for rows in (1, 17, 65, 300):
        part, ids = x[5 : 5 + rows], torch.ones(rows, 1, dtype=torch.int32)
        assert torch.equal(ops.linear(part, weight), whole[5 : 5 + rows])
        assert torch.equal(ops.expert_linear(part, stack_of(ops, stack), ids), whole[5 : 5 + rows])


def test_a_matrix_of_another_shape_is_refused(ops):
    with pytest.raises(ValueError, match="expected a 64 x 128 matrix"):
        ops.pack_into(ops.empty_stack(1, 64, 128, FP32), 0, torch.zeros(1, 128))
