import pytest
import torch
from torch.testing import assert_close

from splitserve.kernels.ops import Draws
from splitserve.kernels.reference import TorchOps

reference = TorchOps()


def draws(rows, temperature=1.0, top_k=0, top_p=1.0):
    return Draws(
        temperature=torch.full([rows], temperature, dtype=torch.float32),
        top_k=torch.full([rows], top_k, dtype=torch.int32),
        top_p=torch.full([rows], top_p, dtype=torch.float32),
        keys=torch.randint(-(2**63), 2**63 - 1, [rows]),
    )


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 1e-30},
        {"temperature": 0.7},
        {"temperature": 1e30},
        {"top_k": 1},
        {"top_k": 7},
        {"top_k": 10**6},
        {"top_p": 0.6},
        {"top_p": 1e-9},
        {"temperature": 2, "top_k": 20, "top_p": 0.8},
    ],
    ids=str,
)
def test_sample_picks_the_reference_token(ops, options):
    logits, how = (2 * torch.randn(64, 1010))[:, :1003], draws(64, **options)
    assert torch.equal(ops.sample(logits, how), reference.sample(logits, how))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 8, 2, 4, 5]),
        ({"temperature": 0.5}, [1, 64, 4, 16, 25]),
        ({"top_k": 2}, [0, 8, 0, 0, 5]),
        ({"top_p": 0.7}, [0, 8, 0, 4, 5]),
        ({"top_k": 3, "top_p": 0.7}, [0, 8, 0, 0, 5]),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(ops, options, weights):
    logits = torch.tensor([1.0, 8, 2, 4, 5]).log().expand(20_000, 5)
    shares = ops.sample(logits, draws(20_000, **options)).bincount(minlength=5) / 20_000
    expected = torch.tensor(weights) / sum(weights)
    assert_close(shares, expected, atol=0.012, rtol=0)
    assert not shares[expected == 0].any()


def test_greedy_takes_the_first_of_equal_logits(ops):
    logits = torch.zeros(2, 50)
    logits[0, [21, 22, 40]] = logits[1, 49] = 1
    assert ops.sample(logits, draws(2, temperature=0)).tolist() == [21, 49]


@pytest.mark.parametrize("temperature", [0, 1])
def test_broken_logits_mark_their_row_alone(ops, temperature):
    logits = torch.full([4, 37], -torch.inf)
    logits[:3, 9] = 0
    logits[1, 36], logits[2, 3] = torch.nan, torch.inf
    for backend in (ops, reference):
        assert backend.sample(logits, draws(4, temperature)).tolist() == [9, -1, -1, -1]


def test_log_sum_exp_matches_the_reference(ops):
    logits = torch.randn(3, 5003) * torch.tensor([[0.1], [5], [500]])
    assert_close(ops.log_sum_exp(logits), reference.log_sum_exp(logits))
