"""The engine on a GPU, in the loop that a worker runs."""

import asyncio

import pytest
import torch

from splitserve.common.sampling.params import SamplingParams
from tests.support import speculation
from tests.support.checkpoints import TINY, save_tiny_checkpoint
from tests.support.engines import make_engine, random_prompt, run_in_loop
from tests.support.oracle import Oracle
from tests.support.workers import assert_close_outputs, outputs_of_sequences

GREEDY = SamplingParams(max_tokens=12, temperature=0, logprobs=0)
REQUESTS = [(random_prompt(length, length), GREEDY) for length in (1, 2, 17, 64, 150)]
# A CPU pads and overlaps its steps only when it is told to.
AS_ON_A_GPU = {"max_batch_tokens": 64, "max_running": 8, "pad_steps": True, "overlap_steps": "on"}
EAGER = {"no_cuda_graphs": True, "pad_steps": False, "overlap_steps": "off"}
KINDS = ["llama", "qwen3_moe", "nemotron_h", "qwen3_5_text", "deepseek_v3", "gemma4_text"]
KINDS += ["glm_moe_dsa", "deepseek_v4"]

# The kit's host has transformers 5.17, which ignores these keys, and acts as with these values.
AS_IN_OLD_TRANSFORMERS = {
    "mamba2": {"n_groups": 1},
    "gpt_oss": {"swiglu_limit": 7.0},
    "mimo_v2_flash": {"sliding_window_size": None, "sliding_window": 19},
    "minimax_m2": {"rotary_dim": 14},
}


def run(folder, requests=REQUESTS, **settings):
    engine = make_engine(folder, **AS_ON_A_GPU | settings)
    return outputs_of_sequences(asyncio.run(run_in_loop(engine, requests)))


@pytest.mark.parametrize("family", TINY)
def test_each_family_gives_the_tokens_of_transformers(tmp_path, device, family):
    folder = save_tiny_checkpoint(tmp_path, family, **AS_IN_OLD_TRANSFORMERS.get(family, {}))
    assert_close_outputs(run(folder, device=device), Oracle(folder).outputs(REQUESTS))


@pytest.mark.parametrize("family", KINDS)
def test_graphs_give_the_tokens_of_eager_steps(models, device, family):
    folder = models.target(family)
    eager = run(folder, device=device, **EAGER)
    # First, so that a failure tells a faulty kernel from a faulty capture.
    assert_close_outputs(eager, Oracle(folder).outputs(REQUESTS))
    assert_close_outputs(run(folder, device=device), eager)


@pytest.mark.parametrize("family", KINDS)
def test_deterministic_output_does_not_depend_on_the_batch_or_the_chunks(models, device, family):
    folder = models.target(family)
    options = {"device": device, "deterministic": True, "dtype": "bfloat16"}
    together = run(folder, **options)
    assert run(folder, **options, max_running=1) == together
    assert run(folder, **options, **EAGER, max_batch_tokens=7, block_size=24) == together


@pytest.mark.parametrize("family", ["qwen3", "nemotron_h", "deepseek_v3"])
@pytest.mark.parametrize("kv_dtype", ["auto", "fp8", "int8"])
def test_bfloat16_is_about_as_close_to_float32_as_on_the_cpu(models, device, family, kv_dtype):
    folder = models.target(family)
    params = SamplingParams(max_tokens=1, temperature=0, logprobs=0)
    requests = [(random_prompt(n, 40), params) for n in range(32)]

    def best_logprobs(**settings):
        return torch.tensor([logprobs for _, logprobs in run(folder, requests, **settings)])

    reference, narrow = EAGER | {"kernels": "torch"}, {"dtype": "bfloat16", "kv_dtype": kv_dtype}
    exact = best_logprobs(**reference)
    cpu_error = (best_logprobs(**reference, **narrow) - exact).abs().mean()
    assert (best_logprobs(device=device, **narrow) - exact).abs().mean() < 2 * cpu_error


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("quantize", ["fp8", "int4"])
def test_a_quantised_model_gives_the_references_tokens_and_the_same_bits_in_any_batch(
    models, device, family, quantize
):
    folder, options = models.target(family), {"device": device, "quantize": quantize}
    # A CPU's own kernels would round the activations.
    ours = run(folder, **options, kernels="auto" if device == "cuda" else "torch")
    assert_close_outputs(ours, run(folder, **options, **EAGER, kernels="torch"))
    options |= {"deterministic": True, "dtype": "bfloat16"}
    assert run(folder, **options, **EAGER, max_running=1) == run(folder, **options)


@pytest.mark.parametrize("kind", ["ngram", "draft", "eagle3", "mtp"])
def test_speculation_changes_no_bit(models, device, kind):
    if kind == "eagle3":
        pytest.importorskip("speculators")  # which makes the head, and is not in the kit
    folder = models.target("qwen3_5+mtp" if kind == "mtp" else "llama")
    requests = speculation.REQUESTS
    options = {"device": device, "deterministic": True}
    drafting = {"speculate": models.flag(kind), "speculate_always": True}
    assert run(folder, requests, **options, **drafting) == run(folder, requests, **options)
