import pytest
import torch
from torch.testing import assert_close

from splitserve.kernels.ops import Draws
from tests.kernels.triton_ops.comparison import reference

# temperature, top_k, top_p
OPTIONS = [
    (0, 3, 0.5),
    (1e-30, 0, 1),
    (0.7, 0, 1),
    (1e30, 0, 1),
    (1, 1, 1),
    (3, 2, 1),
    (2, 7, 1),
    (9, 900, 1),
    (1, 10**6, 1),
    (1, 0, 0.6),
    (0.2, 0, 0.999),
    (1, 0, 1e-9),
    (2, 20, 0.8),
    (2, 3000, 0.3),
]


def draws(options):
    temperature, top_k, top_p = torch.tensor(options, dtype=torch.float32).T.contiguous()
    keys = torch.randint(-(2**63), 2**63 - 1, [len(options)])
    return Draws(temperature, top_k.int(), top_p, keys)


@pytest.mark.parametrize("repeats", [2, pytest.param(30, marks=pytest.mark.slow)])
def test_each_row_of_a_mixed_batch_picks_the_reference_token(ops, repeats):
    how = draws(OPTIONS * repeats)
    logits = (2 * torch.randn(len(how.keys), 4510))[:, :4503]
    logits[:, 100:2300:2] = -torch.inf
    assert torch.equal(ops.sample(logits, how), reference.sample(logits, how))


@pytest.mark.parametrize(
    ("top_k", "top_p", "allowed"),
    [(2, 1, {7, 2100}), (3, 1, {7, 2100, 9, 2101}), (0, 0.3, {7, 2100}), (5, 0.1, {7})],
)
def test_the_floor_is_exact_to_the_last_digit_and_keeps_ties(ops, top_k, top_p, allowed):
    logits = torch.full([2200], -torch.inf)
    logits[[7, 2100, 9, 2101, 11, 12]] = -1e-6 * torch.tensor([0, 1, 2, 2, 3, 4])
    tokens = ops.sample(logits.expand(16, -1), draws([(1, top_k, top_p)] * 16))
    assert set(tokens.tolist()) == allowed


def test_tokens_too_light_to_be_tallied_still_count_towards_top_p(ops):
    logits = torch.full([2000], 1e-4).log()  # 0.2 in all
    logits[:3] = torch.tensor([1, 0.9, 0.8]).log()  # the first is over 0.36 only without them
    assert set(ops.sample(logits.expand(16, -1), draws([(1, 0, 0.36)] * 16)).tolist()) == {0, 1}


def test_ties_and_faults_across_parts_of_the_vocabulary(ops):
    logits = torch.full([3, 6500], -torch.inf)
    logits[:, [2050, 6499]], logits[1, 5000], logits[2, 6499] = 1, torch.nan, 2
    assert ops.sample(logits, draws([(0, 0, 1)] * 3)).tolist() == [2050, -1, 6499]
    assert_close(ops.log_sum_exp(logits[::2]), reference.log_sum_exp(logits[::2]))
