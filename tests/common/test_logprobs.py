"""Logprobs of the distribution that was sampled, against `transformers`' own processors."""

import math

import pytest
import torch
import transformers

from splitserve.common.device.device import Device
from splitserve.common.sampling.params import MAX_LOGPROBS, SamplingParams
from splitserve.common.sampling.sampler import PendingSamples
from splitserve.common.sampling.state import Draw
from splitserve.kernels.backends import load_ops

LOGITS = 3 * torch.randn(1, 500, generator=torch.Generator().manual_seed(0))
CASES = [
    {},
    {"temperature": 0.6},
    {"temperature": 1.7, "top_k": 9},
    {"top_k": -1, "top_p": 0.8},
    {"top_k": 10**6, "top_p": 1e-9},
    {"temperature": 2, "top_k": 40, "top_p": 0.9},
    {"temperature": 1.5, "min_p": 0.05},
]
WARPERS = {
    "temperature": lambda value: transformers.TemperatureLogitsWarper(float(value)),
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


def sample(*each):
    ops = load_ops("native", 1, torch.device("cpu"))
    draws = [Draw(SamplingParams(1, **options), 0) for options in each]
    return PendingSamples(ops, Device(), LOGITS.repeat(len(draws), 1), draws).read()


def processed(options, logprobs=MAX_LOGPROBS):
    return options | {"logprobs": logprobs, "logprobs_mode": "processed_logprobs"}


@pytest.mark.parametrize("options", CASES, ids=str)
def test_processed_logprobs_are_those_of_what_could_be_drawn(options):
    scores = LOGITS
    for name, value in options.items():
        scores = WARPERS[name](value)(None, scores) if value > 0 else scores
    expected = scores[0].log_softmax(dim=0)
    [got] = sample(processed(options))
    assert got.logprob == pytest.approx(float(expected[got.token]), abs=1e-5)
    assert len(got.top) == min(MAX_LOGPROBS, int((expected > -math.inf).sum()))
    assert dict(got.top) == pytest.approx({id: float(expected[id]) for id, _ in got.top}, abs=1e-5)


def test_raw_and_greedy_logprobs_are_the_models_own_and_the_mode_changes_no_token():
    raw, greedy, same = sample(
        {"logprobs": 3, "top_k": 2},
        processed({"temperature": 0, "top_k": 2}, 3),
        processed({"top_k": 2}),
    )
    best = LOGITS[0].log_softmax(dim=0).topk(3)
    for got in raw, greedy:
        assert dict(got.top) == pytest.approx(
            dict(zip(*(x.tolist() for x in best[::-1]), strict=True)), abs=1e-5
        )
    assert same.token == raw.token


def test_no_row_depends_on_what_the_others_ask_for():
    each = [processed(options, count) for options in CASES for count in (0, 5, 100)]
    each += [{}, {"logprobs": 2}, {"logprobs": 21}]
    assert sample(*each) == [sample(options)[0] for options in each]
