"""Routing, and the products with a stack of matrices."""

import dataclasses

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from splitserve.kernels.backends import load_ops
from splitserve.kernels.ops import Routing
from splitserve.kernels.reference import TorchOps
from tests.kernels.operands import int32, stack_of, strided

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
BIAS = torch.linspace(-0.9, 0.1, 30).roll(7)
ROUTINGS = {
    "mixtral": Routing(2, "softmax", normalize=True),
    "qwen3": Routing(7, "softmax", normalize=False),
    "all": Routing(30, "sigmoid", normalize=False),
    "deepseek": Routing(5, "sigmoid", True, scale=2.5, bias=BIAS, groups=6, top_groups=2),
    "deepseek_v2": Routing(5, "softmax", False, scale=16, groups=6, top_groups=2),
    "gemma4": Routing(4, "softmax", True, expert_scales=BIAS + 2),
    "deepseek_v4": Routing(6, "sqrtsoftplus", True, scale=1.5, bias=BIAS),
    "groups-of-one": Routing(3, "sigmoid", False, bias=BIAS, groups=30, top_groups=4),
}
reference = TorchOps()


def as_multiplied(x, build, dtype):
    return x.bfloat16().float() if build.endswith("bf16") and dtype == torch.bfloat16 else x


@pytest.mark.parametrize("name", ROUTINGS)
def test_routing_matches_the_reference_alone_and_in_a_batch(ops, name):
    logits = strided(50, 30).mul_(3)
    ids, weights = ops.route(logits, ROUTINGS[name])
    assert_close((ids, weights), reference.route(logits, ROUTINGS[name]))
    assert (ids.diff() > 0).all()
    assert_close(
        ops.route(logits[9:10], ROUTINGS[name]), (ids[9:10], weights[9:10]), atol=0, rtol=0
    )


def test_a_table_fixes_each_tokens_experts_and_the_logits_weigh_them(ops):
    routing = Routing(2, "sqrtsoftplus", normalize=False, table=int32([[0, 1], [4, 2], [3, 0]]))
    logits = torch.tensor([-30, -9, -0.1, 2, 40]).repeat(3, 1)
    scores = functional.softplus(logits[0]).sqrt()
    for backend in (ops, reference):
        ids, weights = backend.route(logits, routing, int32([5, 6, -1]), int32([1, 0, 0]))
        assert ids.tolist() == [[2, 4], [0, 1], [-1, -1]]
        assert_close(weights, scores[ids] * (ids >= 0), atol=0, rtol=1e-5)


def test_only_the_best_groups_compete_and_the_bias_changes_no_weight(ops):
    scores = torch.tensor([[0.9, 0.1, 0.1, 0.6, 0.5, 0.25, 0.3, 0.3, 0.3]])
    bias = torch.tensor([0, 0, 0, 0, 0, 0.3, 0, 0, 0])
    routing = Routing(2, "sigmoid", True, scale=1.7, bias=bias, groups=3, top_groups=1)
    for backend in (ops, reference):
        expected = int32([[3, 5]]), torch.tensor([[1.2, 0.5]])
        assert_close(backend.route(scores.logit(), routing), expected)


def test_saturated_scores_are_ranked_by_their_logits(ops):
    logits, routing = torch.tensor([[20.0, 40, 30]]), Routing(1, "sigmoid", normalize=False)
    for backend in (ops, reference):
        assert_close(backend.route(logits, routing), (int32([[1]]), torch.ones(1, 1)))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_ties_broken_rows_and_padding(ops, scoring):
    logits, routing = torch.zeros(5, 20), Routing(2, scoring, True, groups=4, top_groups=2)
    logits[1, [19, 7, 8, 17]], logits[2, 19], logits[3, 4] = 1, torch.nan, torch.inf
    logits[4] = torch.nan
    for backend in (ops, reference):
        ids, weights = backend.route(logits, routing, slots=int32([0, 1, 2, 3, -1]))
        assert ids.tolist() == [[0, 1], [7, 8], [0, 1], [0, 1], [-1, -1]]
        expected = torch.tensor([0.5, 0.5, torch.nan, torch.nan, 0])[:, None].expand(5, 2)
        assert_close(weights, expected, equal_nan=True)


@pytest.mark.parametrize("change", [{"top_k": 11}, {"groups": 7}, {"top_groups": 7}])
def test_an_impossible_routing_is_refused(change):
    routing = dataclasses.replace(ROUTINGS["deepseek"], **change)
    with pytest.raises(ValueError, match="cannot pick"):
        load_ops("native", threads=1).route(torch.zeros(1, 30), routing)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("row_per_id", [False, True])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(0, 5, 4), (1, 1, 1), (210, 131, 37)])
def test_expert_linear_matches_the_reference(ops, build, dtype, row_per_id, rows, outputs, inputs):
    matrices = (torch.randn(5, outputs, inputs) * inputs**-0.5).to(dtype)
    ids = torch.randint(-1, 9, [rows, 4], dtype=torch.int32)[:, :3]
    ids[ids == 4] = 3  # one expert is crowded and one is idle
    x = strided(rows * (3 if row_per_id else 1), inputs)
    if row_per_id:
        x[(ids.flatten() < 2) | (ids.flatten() > 6)] = torch.nan
    expected = reference.expert_linear(
        as_multiplied(x, build, dtype), stack_of(reference, matrices.float()), ids, first=2
    )
    assert_close(ops.expert_linear(x, stack_of(ops, matrices), ids, first=2), expected)


@pytest.mark.parametrize("rows", [1, 9])
def test_an_experts_bias_is_added_only_where_it_is_held(ops, rows):
    matrices, bias, x = torch.randn(2, 70, 5), torch.randn(2, 70), torch.randn(rows, 5)
    ids, expected = int32([[0, 1, 2, 3]] * rows), torch.zeros(rows, 4, 70)
    expected[:, 1:3] = torch.einsum("ri,eoi->reo", x, matrices) + bias
    for backend in (ops, reference):
        stack = dataclasses.replace(stack_of(backend, matrices), bias=bias)
        assert_close(backend.expert_linear(x, stack, ids, first=1), expected.flatten(0, 1))


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_expert_gives_the_bits_of_a_linear_layer_on_any_rank(ops, dtype):
    matrices, x = torch.randn(3, 70, 1601).to(dtype), torch.randn(60, 1601)
    ids = torch.rand(60, 3).argsort()[:, :2].int()
    dense = torch.stack([ops.linear(x, ops.pack(matrix)) for matrix in matrices], dim=1)
    expected = dense[torch.arange(60)[:, None], ids].flatten(0, 1)
    assert torch.equal(ops.expert_linear(x, stack_of(ops, matrices), ids), expected)
    ranks = [
        ops.expert_linear(x[:3], stack_of(ops, matrices[first:stop]), ids[:3], first)
        for first, stop in [(0, 1), (1, 1), (1, 3)]
    ]
    assert torch.equal(sum(ranks), expected[:6])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [0, 1, 53])
def test_head_linear_reads_the_start_of_each_head(ops, build, dtype, rows):
    matrices, x = torch.randn(3, 67, 9).to(dtype), strided(rows, 3 * 13)
    x.unflatten(1, (3, 13))[..., 9:] = torch.nan
    expected = reference.head_linear(
        as_multiplied(x, build, dtype), stack_of(reference, matrices.float())
    )
    assert_close(ops.head_linear(x, stack_of(ops, matrices)), expected)


@pytest.mark.parametrize("rows", [0, 6])
@pytest.mark.parametrize("with_shared", [False, True])
def test_combine_adds_in_the_order_of_the_reference(ops, rows, with_shared):
    shared = strided(rows, 37) if with_shared else None
    arguments = strided(rows * 5, 37), strided(rows, 5), shared
    assert torch.equal(ops.combine(*arguments), reference.combine(*arguments))


def test_a_matrix_of_another_shape_is_refused():
    ops = load_ops("native", threads=1)
    with pytest.raises(ValueError, match="expected a 64 x 128 matrix"):
        ops.pack_into(ops.empty_stack(1, 64, 128, torch.float32), 0, torch.zeros(128, 64))
