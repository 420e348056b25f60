"""Every family against `transformers`."""

import re
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from splitserve.common.base.errors import StartupError
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.scheduler.step import SPARE_LOGIT_ROWS
from splitserve.common.spec.model import CONV_BC, CONV_X, SSM
from tests.support import ranks
from tests.support.checkpoints import copy_with, edited_weights, save_tiny_checkpoint
from tests.support.engines import generate, make_engine, random_prompt, sequence_of
from tests.support.oracle import Oracle

SHORT = {"rope_theta": 500.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
MSCALED_YARN = {"rope_type": "yarn", "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 0.7}
MROPE = {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True}
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1.5, 2], "long_factor": [1.2, 5, 30]}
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
    "mixtral": ("mixtral", {}),
    "mixtral-sliding-one-expert": ("mixtral", {"sliding_window": 24, "num_experts_per_tok": 1}),
    "qwen3_moe": ("qwen3_moe", {}),
    "qwen3_moe-unnormalised-sliding": ("qwen3_moe", {"norm_topk_prob": False} | SLIDING),
    "qwen3_moe-some-dense": ("qwen3_moe", {
        "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3],
        "attention_bias": True, "tie_word_embeddings": True}),
    "deepseek_v3": ("deepseek_v3", {}),
    "deepseek_v3-yarn-biases": ("deepseek_v3", {
        "rope_parameters": MSCALED_YARN | SHORT, "attention_bias": True, "rms_norm_eps": 0.1,
        "n_shared_experts": 2}),
    "deepseek_v3-plain": ("deepseek_v3", {
        "q_lora_rank": None, "rope_interleave": False, "first_k_dense_replace": 0, "n_group": 1,
        "topk_group": 1, "norm_topk_prob": False, "tie_word_embeddings": True}),
    "deepseek_v32": ("deepseek_v32", {"rope_parameters": MSCALED_YARN | SHORT}),
    "glm_moe_dsa": ("glm_moe_dsa", {}),
    "glm_moe_dsa-by-frequency": ("glm_moe_dsa", {
        "indexer_types": None, "index_topk_freq": 2, "index_skip_topk_offset": 1, "index_topk": 70,
        "mlp_layer_types": ["sparse", "dense", "sparse", "dense"], "rms_norm_eps": 0.1}),
    "deepseek_v4": ("deepseek_v4", {}),
    "deepseek_v4-published-rates-as-held": ("deepseek_v4", {
        "compress_rate_csa": None, "compress_rate_hca": None, "hc_mult": 4, "num_hash_layers": 4,
        "rope_parameters": {"rope_type": "yarn", "factor": 16.0} | SHORT, "rms_norm_eps": 0.1,
        "hc_sinkhorn_iters": 2, "hc_eps": 0.01, "published_names": False}),
    "kimi_linear": ("kimi_linear", {}),
    "kimi_linear-as-held": ("kimi_linear", {
        "q_lora_rank": 40, "moe_renormalize": False, "published_names": False}),
    "mimo_v2_flash": ("mimo_v2_flash", {"attention_bias": True}),
    "kimi_k25": ("kimi_k25", {"n_group": 1, "topk_group": 1}),
    "deepseek_v2": ("deepseek_v2", {"mlp_bias": True, "attention_bias": True}),
    "deepseek_v2-lite": ("deepseek_v2", {
        "q_lora_rank": None, "topk_method": "greedy", "rope_parameters": MSCALED_YARN | SHORT}),
    "glm4_moe": ("glm4_moe", {}),
    "gpt_oss": ("gpt_oss", {}),
    "gpt_oss-square-experts": ("gpt_oss", {
        "intermediate_size": 72, "swiglu_alpha": 0.6, "attention_bias": False,
        "layer_types": ["full_attention", "sliding_attention", "sliding_attention"]}),
    "minimax_m2": ("minimax_m2", {}),
    "ministral3-sliding": ("mistral3", {"model_type": "ministral3", "sliding_window": 24}),
    "qwen3_vl": ("qwen3_vl", {"model_type": "qwen3_vl_text", "rope_parameters": MROPE}),
    "qwen3_vl_moe": ("qwen3_vl_moe", {"model_type": "qwen3_vl_moe_text", "head_dim": 12}),
    "mistral3-tied-as-held": ("mistral3", {"tie_word_embeddings": True, "published_names": False}),
    "gemma2": ("gemma2", {}),
    "gemma3": ("gemma3", {}),
    "gemma3-linear-rope-biases": ("gemma3_text", {
        "rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0,
        "attention_bias": True, "final_logit_softcapping": 9.0}),
    "gemma4": ("gemma4_text", {}),
    "gemma4-plain": ("gemma4", {
        "num_hidden_layers": 3, "layer_types": None, "attention_k_eq_v": False,
        "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "enable_moe_block": False,
        "attention_bias": True, "rms_norm_eps": 0.1}),
    "llama4": ("llama4", {}),
    "llama4-scouts-rope": ("llama4_text", {
        "rope_parameters": LLAMA3 | SHORT | {"high_freq_factor": 1.0}, "use_qk_norm": False,
        "moe_layers": None, "interleave_moe_layer_step": 2, "num_experts_per_tok": 2}),
    "phi3-sliding": ("phi3", {"sliding_window": 24, "partial_rotary_factor": 1.0}),
    "phi3-longrope": ("phi3", {"rope_parameters": LONGROPE}),
    "smollm3-sliding": ("smollm3", SLIDING),
    "mamba2": ("mamba2", {}),
    "mamba2-one-group-tied": ("mamba2", {
        "n_groups": 1, "conv_kernel": 2, "use_bias": True, "use_conv_bias": False,
        "tie_word_embeddings": True}),
    "nemotron_h": ("nemotron_h", {}),
    "nemotron_h-bottleneck-biases": ("nemotron_h", {
        "hybrid_override_pattern": "ME*-E", "moe_latent_size": 30, "mlp_bias": True,
        "use_bias": True, "n_groups": 3, "conv_kernel": 5, "layer_norm_epsilon": 0.1,
        "n_routed_experts": 6, "n_group": 2, "topk_group": 1}),
    "qwen3_next-some-dense-yarn": ("qwen3_next", {
        "num_hidden_layers": 4, "layer_types": None, "full_attention_interval": 2,
        "decoder_sparse_step": 2, "mlp_only_layers": [3], "norm_topk_prob": False,
        "rope_parameters": {"rope_type": "yarn", "factor": 16.0} | SHORT}),
    "qwen3_5": ("qwen3_5", {}),
    "qwen3_5-text-tied-biases": ("qwen3_5_text", {
        "tie_word_embeddings": True, "attention_bias": True, "linear_num_key_heads": 6,
        "linear_conv_kernel_dim": 2, "partial_rotary_factor": 0.5, "rms_norm_eps": 0.1}),
    "qwen3_5_moe": ("qwen3_5_moe", {"published_names": False}),
    "lfm2": ("lfm2", {}),
    "lfm2-biases": ("lfm2", {
        "conv_bias": True, "conv_L_cache": 5, "block_ffn_dim_multiplier": 1.3, "norm_eps": 0.1,
        "layer_types": ["full_attention", "conv", "conv"], "tie_word_embeddings": False}),
    "granite": ("granitemoehybrid", {}),
    "granite-dense-rope-biases": ("granitemoehybrid", {
        "num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope",
        "attention_bias": True, "mamba_proj_bias": True, "mamba_conv_bias": False,
        "mamba_n_groups": 2, "tie_word_embeddings": True}),
}  # fmt: skip
PROMPTS = [random_prompt(length, length) for length in (1, 2, 17, 150)]  # 2 is under a conv's taps
RECURRENT_FAMILIES = ["mamba2", "nemotron_h", "granitemoehybrid", "qwen3_5_text", "lfm2"]
RECURRENT_FAMILIES += ["kimi_linear"]


def assert_matches_transformers(folder, **settings):
    engine = make_engine(folder, dtype="float32", max_batch_tokens=64, **settings)
    params = SamplingParams(max_tokens=24, temperature=0, logprobs=5)
    oracle = Oracle(folder)
    for prompt, sequence in zip(
        PROMPTS, generate(engine, [(p, params) for p in PROMPTS]), strict=True
    ):
        tokens, logprobs = oracle.greedy(prompt, 24)
        assert [sample.token for sample in sequence.output.samples] == tokens
        for sample, expected in zip(sequence.output.samples, logprobs, strict=True):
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


def test_a_workers_context_picks_longropes_factors_and_keeps_its_cache_apart(tmp_path):
    options = {"rope_parameters": LONGROPE, "original_max_position_embeddings": 100}
    folder = save_tiny_checkpoint(tmp_path, "phi3", **options)
    short, long, longer = (make_engine(folder, max_model_len=n) for n in (None, 200, 300))
    assert short.info.limits.max_model_len == 100
    assert short.info.identity != long.info.identity == longer.info.identity

    params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0)
    [sequence] = generate(long, [(prompt := PROMPTS[-1], params)])
    expected = Oracle(folder).logprobs(prompt)[range(len(prompt) - 1), prompt[1:]]
    scores = [score.logprob for score in sequence.output.scores]
    assert_close(torch.tensor(scores), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"pad_steps": True}, {"kernels": "torch"}])
def test_layers_that_share_kv_compute_only_rows_with_logits(tmp_path, monkeypatch, settings):
    """One prompt is scored, so it needs every row. The other has chunks that need none."""
    # A padded step has all the logit rows that it may have, so the steps must be longer than that.
    tokens = 2 * SPARE_LOGIT_ROWS
    folder = save_tiny_checkpoint(tmp_path, "gemma4_text", sliding_window=tokens)  # limits a chunk
    engine, rows = make_engine(folder, max_batch_tokens=tokens, max_running=2, **settings), set()
    rope_append = type(engine.ops).rope_append

    def counting(ops, qkv, pages, batch, rotations, norms, options):
        rows.add((options.parts, len(qkv)))
        return rope_append(ops, qkv, pages, batch, rotations, norms, options)

    monkeypatch.setattr(type(engine.ops), "rope_append", counting)
    params, oracle = SamplingParams(max_tokens=1, temperature=0, logprobs=0), Oracle(folder)
    long, short = random_prompt(0, tokens + 50), PROMPTS[2]
    requests = [(long, params), (short, replace(params, prompt_logprobs=0))]
    plain, scored = generate(engine, requests)
    expected = oracle.logprobs(short)[range(len(short) - 1), short[1:]].tolist()
    assert [score.logprob for score in scored.output.scores] == pytest.approx(expected, abs=1e-3)
    best = oracle.logprobs(long)[-1].max().item()
    assert plain.output.samples[0].logprob == pytest.approx(best, abs=1e-3)
    assert max(n for parts, n in rows if parts == "q") < max(n for _, n in rows), rows


@pytest.mark.parametrize("saved", ["head only", "both", "both, and different"])
def test_tied_embeddings_saved_in_other_ways(tmp_path, saved):
    folder = save_tiny_checkpoint(tmp_path, "llama", tie_word_embeddings=True)
    with edited_weights(folder) as tensors:
        table = tensors["model.embed_tokens.weight"]
        tensors["lm_head.weight"] = table.flip(0) if "different" in saved else table.clone()
        if saved == "head only":
            del tensors["model.embed_tokens.weight"]
    assert_matches_transformers(folder)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.15), ("float16", 0.02)])
def test_narrow_dtypes_differ_only_by_rounding(tiny, dtype, tolerance):
    params = SamplingParams(max_tokens=1, temperature=0, logprobs=20)
    engine = make_engine(tiny, dtype=dtype)
    [sequence] = generate(engine, [(PROMPTS[-1], params)])
    ids, values = zip(*sequence.output.samples[0].top, strict=True)
    _, [expected] = Oracle(tiny).greedy(PROMPTS[-1], 1)
    if engine.info.numerics == "native-avx512_bf16/bfloat16":
        # These kernels round a product's inputs too, as `transformers` does in that dtype.
        _, [rounded] = Oracle(tiny, torch.bfloat16).greedy(PROMPTS[-1], 1)
        tolerance = (rounded - expected)[list(ids)].abs().max().item()
    assert_close(torch.tensor(values), expected[list(ids)], atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("family", "stack"),
    [
        ("mixtral", "model.layers.0.mlp.experts.gate_up_proj"),
        ("deepseek_v3", "model.layers.1.mlp.experts.gate_up_proj"),
        ("nemotron_h", "model.layers.4.mixer.experts.up_proj"),
        ("granitemoehybrid", "model.layers.0.block_sparse_moe.experts.gate_up_proj"),
    ],
)
def test_weights_saved_as_transformers_holds_them(tmp_path, family, stack):
    folder = save_tiny_checkpoint(tmp_path, family, published_names=False)
    with edited_weights(folder) as tensors:
        assert tensors[stack].ndim == 3
    assert_matches_transformers(folder)


@pytest.mark.parametrize("width", [36, 72])
@pytest.mark.parametrize("published_names", [False, True])
def test_a_square_stack_of_experts_is_turned_as_the_other_one_is(tmp_path, width, published_names):
    """Its own shape cannot say which way it was saved."""
    options = {"model_type": "qwen3_vl_moe_text", "head_dim": 12, "moe_intermediate_size": width}
    held = save_tiny_checkpoint(tmp_path / "held", "qwen3_vl_moe", published_names=False, **options)
    folder = copy_with(held, tmp_path / "saved")
    with edited_weights(folder) as tensors:
        stacks = [name for name in tensors if published_names and ".experts." in name]
        tensors |= {name: tensors[name].mT.contiguous() for name in stacks}
    ranks.assert_matches_transformers(ranks.logits_at_stops(folder), held)


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_time_step_limits_apply_to_every_token(tmp_path, kernels):
    """`transformers` leaves them out of its single-token update, so it gets one whole pass."""
    folder = save_tiny_checkpoint(tmp_path, "mamba2", time_step_limit=[0.3, 0.9])
    prompt, params = PROMPTS[2], SamplingParams(max_tokens=12, temperature=0, logprobs=0)
    [sequence] = generate(make_engine(folder, kernels=kernels), [(prompt, params)])
    tokens = [sample.token for sample in sequence.output.samples]
    expected = Oracle(folder).logprobs(prompt + tokens)[len(prompt) - 1 : -1].max(dim=1)
    assert tokens == expected.indices.tolist()
    logprobs = torch.tensor([sample.logprob for sample in sequence.output.samples])
    assert_close(logprobs, expected.values, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", RECURRENT_FAMILIES)
def test_the_test_models_depend_on_every_part_of_their_state(tmp_path, family):
    """Otherwise a state that was lost, or sliced wrongly, could pass every comparison."""
    folder = save_tiny_checkpoint(tmp_path, family)

    def last_logprobs(prompt, wiped):
        engine = make_engine(folder, max_batch_tokens=64)
        sequence = sequence_of(prompt, SamplingParams(max_tokens=1, temperature=0, logprobs=20))
        engine.add(sequence)
        assert [c.stop for c in engine.step().chunks.values()] == [64]
        for pages in engine.storage.pools[wiped].pages_by_layer() if wiped else []:
            pages.data.zero_()
        while engine.step().chunks:
            pass
        return torch.tensor([logprob for _, logprob in sequence.output.samples[0].top])

    lasting = {CONV_X: 1} if family == "lfm2" else {SSM: 60, CONV_X: 1, CONV_BC: 1}
    for state, tokens_later in lasting.items():
        prompt = random_prompt(0, 64 + tokens_later)
        change = last_logprobs(prompt, state) - last_logprobs(prompt, None)
        assert change.abs().max() > 0.05, state


def test_multi_token_prediction_layers_are_left_unread_but_no_others(tmp_path):
    whole = save_tiny_checkpoint(tmp_path / "whole", "deepseek_v3")
    shorter = copy_with(whole, tmp_path / "shorter", num_hidden_layers=2)
    with pytest.raises(StartupError, match=re.escape("model.layers.2.")):
        make_engine(shorter)
    with edited_weights(shorter) as tensors:
        tensors["model.layers.2.eh_proj.weight"] = torch.zeros(72, 144)
    assert_matches_transformers(shorter)

    hybrid = save_tiny_checkpoint(tmp_path / "hybrid", "nemotron_h")
    with edited_weights(hybrid) as tensors:
        tensors["mtp.layers.0.eh_proj.weight"] = torch.zeros(72, 144)
    assert_matches_transformers(hybrid)


@pytest.mark.parametrize("family", ["nemotron_h", "deepseek_v3"])
def test_weights_stored_in_bfloat16(tmp_path, family):
    folder = save_tiny_checkpoint(tmp_path, family)
    with edited_weights(folder) as tensors:
        tensors |= {name: tensor.bfloat16() for name, tensor in tensors.items()}
    assert_matches_transformers(folder)
