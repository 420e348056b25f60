"""Every family against `transformers`."""

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from splitserve.common.sampling.params import SamplingParams
from tests.support.checkpoints import copy_with, save_tiny_checkpoint
from tests.support.engines import generate, make_engine, random_prompt
from tests.support.oracle import Oracle

SHORT = {"rope_theta": 500.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
CASES = {
    "llama": ("llama", {}),
    "llama-tied-sharded": ("llama", {"tie_word_embeddings": True, "max_shard_size": "100KB"}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-ungrouped-heads": ("llama", {"num_key_value_heads": 6}),
    "llama3-rope": ("llama", {"rope_parameters": LLAMA3 | SHORT}),
    "linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "dynamic-rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "mistral-sliding": ("mistral", {"sliding_window": 24}),
    "mistral-wide-heads": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "qwen2": ("qwen2", {}),
    "qwen2-sliding": ("qwen2", SLIDING),
    "qwen2-yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 16.0} | SHORT}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3-sliding-biases": ("qwen3", {"head_dim": 16, "attention_bias": True} | SLIDING),
    "deepseek_v3": ("deepseek_v3", {}),
    "granitemoehybrid": ("granitemoehybrid", {}),
    "mamba2": ("mamba2", {}),
    "mixtral": ("mixtral", {}),
    "nemotron_h": ("nemotron_h", {}),
    "qwen3_moe": ("qwen3_moe", {}),
}  # fmt: skip
PROMPTS = [random_prompt(length, length) for length in (1, 17, 150)]


def assert_matches_transformers(folder, **settings):
    engine = make_engine(folder, dtype="float32", max_batch_tokens=64, **settings)
    params = SamplingParams(max_tokens=24, temperature=0, logprobs=5)
    oracle = Oracle(folder)
    for prompt, sequence in zip(
        PROMPTS, generate(engine, [(p, params) for p in PROMPTS]), strict=True
    ):
        tokens, logprobs = oracle.greedy(prompt, 24)
        assert [sample.token for sample in sequence.samples] == tokens
        for sample, expected in zip(sequence.samples, logprobs, strict=True):
            ids, values = zip((sample.token, sample.logprob), *sample.top, strict=True)
            assert_close(torch.tensor(values), expected[list(ids)], atol=1e-3, rtol=0)
            assert_close(torch.tensor(values[1:]), expected.topk(5).values, atol=1e-3, rtol=0)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_greedy_tokens_and_logprobs_match_transformers(tmp_path, case, kernels):
    family, options = CASES[case]
    assert_matches_transformers(save_tiny_checkpoint(tmp_path, family, **options), kernels=kernels)


def test_a_config_in_the_older_spelling(tiny, tmp_path):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    old = {"rope_parameters": None, "rope_theta": 300, "rope_scaling": scaling}
    assert_matches_transformers(copy_with(tiny, tmp_path / "old", **old))


@pytest.mark.parametrize("saved", ["head only", "both", "both, and different"])
def test_tied_embeddings_saved_in_other_ways(tmp_path, saved):
    folder = save_tiny_checkpoint(tmp_path, "llama", tie_word_embeddings=True)
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    table = tensors["model.embed_tokens.weight"]
    tensors["lm_head.weight"] = table.flip(0) if "different" in saved else table.clone()
    if saved == "head only":
        del tensors["model.embed_tokens.weight"]
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    assert_matches_transformers(folder)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.15), ("float16", 0.02)])
def test_narrow_dtypes_differ_only_by_rounding(tiny, dtype, tolerance):
    params = SamplingParams(max_tokens=1, temperature=0, logprobs=20)
    engine = make_engine(tiny, dtype=dtype)
    [sequence] = generate(engine, [(PROMPTS[-1], params)])
    ids, values = zip(*sequence.samples[0].top, strict=True)
    _, [expected] = Oracle(tiny).greedy(PROMPTS[-1], 1)
    if engine.numerics == "native-avx512_bf16/bfloat16":
        # These kernels round a product's inputs too, as `transformers` does in that dtype.
        _, [rounded] = Oracle(tiny, torch.bfloat16).greedy(PROMPTS[-1], 1)
        tolerance = (rounded - expected)[list(ids)].abs().max().item()
    assert_close(torch.tensor(values), expected[list(ids)], atol=tolerance, rtol=0)
