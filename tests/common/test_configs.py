"""Reading configs and checkpoints, and refusing those that cannot run."""

import copy
import dataclasses
import json

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from splitserve.common.base.errors import StartupError
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.spec.registry import FAMILIES, read_spec
from splitserve.common.spec.rope import rotation_table
from splitserve.common.spec.topology import Topology
from tests.support.checkpoints import copy_with, save_tiny_checkpoint
from tests.support.engines import make_engine
from tests.support.strategies import JSON_VALUES

SIZES = {
    "vocab_size": 100,
    "hidden_size": 4096,
    "intermediate_size": 8,
    "num_hidden_layers": 30,
    "num_attention_heads": 64,
}
LLAMA = {"model_type": "llama", **SIZES}
DEEPSEEK_V2 = {"model_type": "deepseek_v2", "num_experts_per_tok": 6}
MISTRAL3 = {"model_type": "mistral3", "text_config": SIZES}
GRANITE_WITH_ATTENTION = {"layer_types": ["attention"] * 30, "position_embedding_type": "rope"}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
SU = {"type": "su", "short_factor": [1] * 32, "long_factor": [2] * 32}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}

# Keys of `transformers` that no family lists.
OF_TRAINING = """
    attention_dropout embd_pdrop hidden_dropout resid_pdrop initializer_range pretraining_tp
    rescale_prenorm_residual router_aux_loss_coef router_jitter_noise time_step_floor time_step_max
    time_step_min time_step_rank"""
OF_THEIR_KERNELS = """
    chunk_size mamba_chunk_size mamba_ssm_cache_dtype moe_shared_expert_overlap num_logits_to_keep
    output_router_logits residual_in_fp32 use_cache use_mamba_kernels"""
READ_ELSEWHERE = "bos_token_id eos_token_id pad_token_id original_max_position_embeddings"


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"kimi_k2"}))
def test_every_key_that_transformers_has_is_read_or_known_to_change_nothing(family):
    theirs, common = (
        {field.name for field in dataclasses.fields(config)}
        for config in (transformers.CONFIG_MAPPING[family], transformers.PreTrainedConfig)
    )
    ours = {
        key
        for name, field in FAMILIES[family].model_fields.items()
        for key in getattr(field.validation_alias, "choices", [name])
    }
    unread = (
        theirs - common - ours - {*f"{OF_TRAINING} {OF_THEIR_KERNELS} {READ_ELSEWHERE}".split()}
    )
    assert unread == ({"expand"} if family == "nemotron_h" else set())  # its heads give the width


@pytest.mark.parametrize(
    ("storage", "dtype"),
    [
        ({}, "float32"),
        ({"dtype": None, "torch_dtype": "float16"}, "float16"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "bfloat16"),  # as gpt-oss is published
        ({"quantization_config": FP8, "dtype": "float32"}, "float32"),
    ],
)
def test_the_dtype_of_a_config(storage, dtype):
    assert read_spec(LLAMA | storage).dtype == dtype


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe"])
def test_attention_defaults_are_those_of_transformers(family):
    spec, theirs = (
        read_spec(SIZES | {"model_type": family}),
        transformers.AutoConfig.for_model(family, **SIZES),
    )
    attention = spec.layers[-1].mixer
    assert attention.kv_heads == theirs.num_key_value_heads
    assert attention.head_dim == (getattr(theirs, "head_dim", None) or 64)
    assert attention.window == getattr(theirs, "sliding_window", None)
    assert spec.context == theirs.max_position_embeddings
    assert spec.norm_eps == theirs.rms_norm_eps
    assert spec.tied_embeddings == theirs.tie_word_embeddings
    assert attention.rope.rope_theta == theirs.rope_parameters["rope_theta"]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in FAMILIES if family not in ("kimi_k2", "deepseek_v2")),
        ("deepseek_v2", {"num_experts_per_tok": 6}),
        ("granitemoehybrid", GRANITE_WITH_ATTENTION),
    ],
)
def test_a_config_reads_the_same_once_transformers_has_filled_in_its_defaults(family, options):
    sparse = SIZES | options
    filled = transformers.AutoConfig.for_model(family, **sparse).to_json_string(use_diff=False)
    assert read_spec(json.loads(filled)) == read_spec(sparse | {"model_type": family})


@pytest.mark.parametrize(
    ("theta", "scaling"),
    [
        (1e6, YARN),
        (1e4, YARN | {"beta_fast": 16, "truncate": False, "mscale": 1.0, "mscale_all_dim": 0.7}),
        (1e4, YARN | {"attention_factor": 1.0}),
        (5e5, {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0,
               "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}),
    ],
)  # fmt: skip
def test_rotations_at_published_sizes_match_transformers(theta, scaling):
    options = {"rope_theta": theta, "head_dim": 128, "max_position_embeddings": 131072}
    rope = read_spec(LLAMA | options | {"rope_scaling": scaling}).layers[0].mixer.rope
    theirs = LlamaRotaryEmbedding(transformers.LlamaConfig(rope_scaling=dict(scaling), **options))
    assert_close(
        torch.from_numpy(rope.frequencies(128)).float(), theirs.inv_freq, atol=0, rtol=2e-6
    )
    cos, sin = theirs(torch.zeros(1), torch.arange(1000)[None])
    expected = torch.cat([cos[0, :, :64], sin[0, :, :64]], dim=1)
    assert_close(torch.from_numpy(rotation_table(rope, 128, 1000)), expected, atol=2e-4, rtol=0)


def test_yarn_without_a_factor_stretches_to_the_configured_context():
    config = LLAMA | {"max_position_embeddings": 131072}
    implied = read_spec(config | {"rope_scaling": YARN | {"factor": None}})
    assert implied == read_spec(config | {"rope_scaling": YARN})


def test_a_stage_holds_every_cache_that_its_layers_read():
    spec = read_spec(SIZES | {"model_type": "gemma4_text", "num_kv_shared_layers": 17})
    for pp in range(1, 13):  # the last global layer with its own KV is the twelfth
        stages = [part.layers(spec) for part in reversed(Topology(pp=pp).partitions)]
        assert [index for stage in stages for index in stage] == list(range(30))
        assert all(stages)
        assert stages[-1].start == (11 if pp > 1 else 0)
    with pytest.raises(StartupError, match="--pp 12 or less"):
        Topology(pp=13).check(spec)


def test_mimos_published_keys_mean_what_those_of_transformers_do():
    sizes = SIZES | {"model_type": "mimo_v2_flash", "num_hidden_layers": 2}
    published = {
        "hybrid_layer_pattern": [1, 0], "moe_layer_freq": [1, 0], "layernorm_epsilon": 0.1,
        "rope_theta": 70, "swa_rope_theta": 30, "partial_rotary_factor": 0.5,
        "sliding_window_size": 9, "n_shared_experts": None, "routed_scaling_factor": None,
    }  # fmt: skip
    ropes = {"full_attention": 70, "sliding_attention": 30}
    theirs = {
        "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 10,
        "mlp_layer_types": ["sparse", "dense"], "rms_norm_eps": 0.1,
        "rope_parameters": {
            kind: {"rope_theta": n, "partial_rotary_factor": 0.5} for kind, n in ropes.items()},
    }  # fmt: skip
    assert read_spec(sizes | published) == read_spec(sizes | theirs) != read_spec(sizes)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("glm_moe_dsa", {"index_topk_freq": 4, "index_skip_topk_offset": 3}),
        ("glm_moe_dsa", {"index_topk_pattern": "FSS" * 10}),
        ("deepseek_v4", {
            "compress_ratios": [0, 0, *[4, 128] * 14, 0], "num_hash_layers": 2, "rope_theta": 70,
            "qk_rope_head_dim": 32, "compress_rope_theta": 900, "rope_scaling": YARN}),
    ],
)  # fmt: skip
def test_published_keys_read_as_transformers_translates_them(family, keys):
    theirs = transformers.AutoConfig.for_model(family, **SIZES | copy.deepcopy(keys))
    translated = {k: v for k, v in json.loads(theirs.to_json_string()).items() if k not in keys}
    assert read_spec(translated) == read_spec(SIZES | keys | {"model_type": family})


def test_yarn_extends_the_context():
    config = SIZES | {"model_type": "qwen2", "max_position_embeddings": 32768, "rope_scaling": YARN}
    assert read_spec(config).context == 131072


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, "'gpt2'.*llama, .*mistral, .*qwen2, qwen3"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "ForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
        ({"quantization_config": FP8 | {"fmt": "e5m2"}}, "fmt"),
        ({"rope_scaling": {"type": "axial"}}, "axial"),
        ({"rope_scaling": {"type": "linear"}}, "lacks .*factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_key_value_heads": 5}, "num_key_value_heads"),
        ({"head_dim": 7}, "head_dim"),
        ({"hidden_size": None}, "hidden_size"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "layer_types"),
        ({"model_type": "qwen2", "dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk"),
        ({"per_layer_config": {"1": {"head_dim": 8}}}, "per_layer_config"),
        ({"model_type": "phi3", "partial_rotary_factor": 0.02}, "partial_rotary_factor"),
        ({"model_type": "phi3", "rope_scaling": SU | {"long_factor": [1]}}, "have 32 entries"),
        ({"model_type": "phi3", "rope_scaling": SU | {"long_mscale": 1.2}}, "long_mscale"),
        ({"model_type": "smollm3", "no_rope_layers": [1, 0]}, "no_rope_layers"),
        ({"model_type": "llama4_text", "rope_scaling": YARN}, "use_qk_norm"),
        ({"model_type": "gemma2", "hidden_activation": "gelu"}, "hidden_activation"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 5}}, "rope_parameters"),
        ({"model_type": "gemma3_text", "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "bidirectional"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 26}, "num_kv_shared_layers"),
        ({"model_type": "gemma4_text", "enable_moe_block": True}, "needs num_experts"),
        ({"model_type": "gemma4_text", "per_layer_config": {"1": {"skip": ["mlp"]}}}, "skip"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok .* 1 to 8"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func"),
        ({"model_type": "deepseek_v3", "topk_method": "greedy"}, "topk_method"),
        ({"model_type": "deepseek_v3", "moe_layer_freq": 2}, "moe_layer_freq"),
        ({"model_type": "deepseek_v3", "n_group": 7}, "n_group must divide"),
        ({"model_type": "deepseek_v3", "topk_group": 9}, "topk_group"),
        ({"model_type": "deepseek_v3", "num_experts_per_tok": 129}, "num_experts_per_tok"),
        ({"model_type": "deepseek_v3", "qk_rope_head_dim": 7}, "qk_rope_head_dim"),
        ({"model_type": "deepseek_v32", "q_lora_rank": None}, "q_lora_rank"),
        ({"model_type": "deepseek_v32", "index_head_dim": 32}, "index_head_dim must be"),
        ({"model_type": "deepseek_v32", "layer_types": ["full_attention"] * 30}, "layer_types"),
        ({"model_type": "deepseek_v32", "mlp_layer_types": ["dense"]}, "mlp_layer_types must"),
        ({"model_type": "glm_moe_dsa", "index_topk_pattern": "SF" * 15}, "the first layer"),
        ({"model_type": "glm_moe_dsa", "index_topk_pattern": "FX" * 15}, "index_topk_pattern"),
        ({"model_type": "glm_moe_dsa", "moe_router_dtype": "bfloat16"}, "moe_router_dtype"),
        ({"model_type": "deepseek_v4", "compress_ratios": [8] * 30}, "compress_ratios"),
        ({"model_type": "deepseek_v4", "compress_ratios": [4] * 29}, "compress_ratios must have"),
        ({"model_type": "deepseek_v4", "compress_ratios": [4] * 31}, "compress_ratios must be 0"),
        ({"model_type": "deepseek_v4", "o_groups": 7}, "o_groups must divide"),
        ({"model_type": "deepseek_v4", "num_key_value_heads": 2}, "num_key_value_heads"),
        ({"model_type": "deepseek_v4", "norm_topk_prob": False}, "norm_topk_prob"),
        ({"model_type": "deepseek_v4", "rope_scaling": SU | {"type": "longrope"}}, "longrope"),
        ({"model_type": "kimi_linear", "mla_use_nope": False}, "mla_use_nope"),
        ({"model_type": "kimi_linear", "attn_res_block_size": 12}, "attn_res_block_size"),
        ({"model_type": "kimi_linear", "linear_attn_config": {"gate_lower_bound": -5}}, "gate_low"),
        ({"model_type": "kimi_linear", "linear_attn_config": {"kda_layers": [1]}}, "kda_layers"),
        ({"model_type": "mimo_v2_flash", "v_head_dim": 256}, "v_head_dim must not"),
        ({"model_type": "mimo_v2_flash", "attention_chunk_size": 64}, "attention_chunk_size"),
        ({"model_type": "mimo_v2_flash", "n_shared_experts": 1}, "n_shared_experts"),
        ({"model_type": "mimo_v2_flash", "moe_layer_freq": [0, 1]}, "moe_layer_freq must"),
        ({"model_type": "mamba2", "rms_norm": False}, "rms_norm"),
        ({"model_type": "mamba2", "n_groups": 3}, "n_groups must divide num_heads"),
        ({"model_type": "mamba2", "expand": 3}, "expand"),
        ({"model_type": "mamba2", "conv_kernel": 1}, "conv_kernel"),
        ({"model_type": "mamba2", "time_step_limit": [1, 0]}, "time_step_limit"),
        ({"model_type": "mamba2", "time_step_limit": [0, float("nan")]}, "time_step_limit"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "MX"}, "hybrid_override_pattern"),
        ({"model_type": "nemotron_h", "layers_block_type": []}, "layers_block_type"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "-E"}, "Mamba or attention"),
        ({"model_type": "nemotron_h", "mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ({"model_type": "nemotron_h", "sliding_window": 64}, "sliding_window"),
        ({"model_type": "nemotron_h", "attention_bias": True}, "attention_bias"),
        ({"model_type": "nemotron_h", "mamba_proj_bias": True}, "mamba_proj_bias"),
        ({"model_type": "granitemoehybrid", "position_embedding_type": "alibi"}, "position_emb"),
        ({"model_type": "granitemoehybrid", "normalization_function": "layernorm"}, "normaliz"),
        ({"model_type": "qwen3_5_text", "attn_output_gate": False}, "attn_output_gate"),
        ({"model_type": "qwen3_5_text", "output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"model_type": "qwen3_5_text", "layer_types": ["sliding_attention"] * 30}, "layer_types"),
        ({"model_type": "qwen3_next", "linear_num_key_heads": 5}, "linear_num_key_heads must"),
        ({"model_type": "qwen3_next", "linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim"),
        ({"model_type": "qwen3_5_moe_text", "mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"model_type": "qwen3_5_moe_text", "norm_topk_prob": False}, "norm_topk_prob"),
        ({"model_type": "lfm2", "conv_L_cache": 1}, "conv_L_cache"),
        ({"model_type": "lfm2", "block_use_swiglu": False}, "block_use_swiglu"),
        ({"model_type": "lfm2", "block_ffn_dim_multiplier": 0.01}, "block_ffn_dim_multiplier"),
        (DEEPSEEK_V2 | {"norm_topk_prob": True}, "norm_topk_prob"),
        (DEEPSEEK_V2 | {"topk_method": "group_limited_greedy"}, "needs n_group"),
        (DEEPSEEK_V2 | {"rope_scaling": SU | {"type": "longrope"}, "qk_rope_head_dim": 8}, "4 ent"),
        (DEEPSEEK_V2 | {"moe_layer_freq": 2}, "moe_layer_freq"),
        ({"model_type": "gpt_oss", "layer_types": ["chunked_attention"] * 30}, "layer_types"),
        ({"model_type": "minimax_m2", "attn_type_list": [1, 0]}, "attn_type_list"),
        ({"model_type": "minimax_m2", "shared_intermediate_size": 8}, "shared_intermediate_size"),
        ({"model_type": "ministral3", "rope_scaling": YARN}, "llama_4_scaling_beta"),
        ({"model_type": "mistral3"}, "lacks text_config"),
        ({"model_type": "mistral3", "text_config": {"model_type": "gpt2"}}, "gpt2.*text_config"),
        ({"model_type": "mistral3", "text_config": SIZES | {"hidden_act": "relu"}}, "hidden_act"),
        (MISTRAL3 | {"architectures": ["Mistral3ForSequenceClassification"]}, "does not generate"),
        (MISTRAL3 | {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"model_type": "granitemoehybrid", "mamba_d_head": 32}, "mamba_d_head"),
        ({"model_type": "granitemoehybrid", "layer_types": ["mamba"]}, "layer_types"),
    ],
)
def test_an_unsupported_option_is_refused_by_name(changes, named):
    with pytest.raises(StartupError, match=named):
        read_spec(LLAMA | changes)


@pytest.mark.parametrize("inner", [False, True])
def test_a_text_model_is_stored_as_either_level_of_its_config_says(inner):
    storage = {"quantization_config": FP8, "torch_dtype": "bfloat16", "tie_word_embeddings": True}
    text = SIZES | {"model_type": "kimi_k2"}
    outer = {"model_type": "kimi_k25", "tie_word_embeddings": False, "text_config": text}
    config = outer | ({"text_config": text | storage} if inner else storage)
    assert read_spec(config) == read_spec(SIZES | {"model_type": "deepseek_v3"} | storage)


@given(family=st.sampled_from(list(FAMILIES)), data=st.data(), value=JSON_VALUES)
def test_any_value_in_a_config_is_read_or_refused_in_one_line(family, data, value):
    key = data.draw(st.sampled_from([*FAMILIES[family].model_fields, "rope_scaling", "rope_theta"]))
    try:
        outcome = str(len(read_spec(SIZES | {"model_type": family, key: value}).layers))
    except StartupError as error:
        outcome = str(error)
    assert "\n" not in outcome


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA, indent=1), encoding, newline="\r\n")
    assert Checkpoint.locate(str(tmp_path)).read_json("config.json") == LLAMA


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"num_hidden_layers": 4}, r"lack model\.layers\.3"),
        ({"num_hidden_layers": 2}, r"model\.layers\.2"),
        ({"intermediate_size": 100}, r"gate_proj.*\[101, 72\].*\[100, 72\]"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(tiny, tmp_path, changes, named):
    with pytest.raises(StartupError, match=named):
        make_engine(copy_with(tiny, tmp_path / "model", **changes))


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("mamba2", {"use_conv_bias": False}, r"hold backbone\.layers\.0\.mixer\.conv1d\.bias"),
        ("mamba2", {"n_groups": 1}, r"in_proj.*\[358, 72\].*\[326, 72\]"),
        ("deepseek_v3", {"n_shared_experts": 0}, r"hold model\.layers\.1\.mlp\.shared_experts"),
        ("deepseek_v3", {"kv_lora_rank": 1024}, "latent of 1032"),
        ("granitemoehybrid", {"num_local_experts": 0}, r"hold .*block_sparse_moe\.input_linear"),
        ("nemotron_h", {"layers_block_type": ["mamba", "mlp"]}, r"hold backbone\.layers\.2"),
    ],
)
def test_other_parts_that_do_not_fit_the_config_are_refused(tmp_path, family, changes, named):
    saved = save_tiny_checkpoint(tmp_path / "saved", family)
    with pytest.raises(StartupError, match=named):
        make_engine(copy_with(saved, tmp_path / "model", **changes))


def test_a_missing_shard_is_named(tmp_path):
    folder = save_tiny_checkpoint(tmp_path, "llama", max_shard_size="100KB")
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(StartupError, match=shard.name):
        make_engine(folder)


def test_a_single_file_wins_over_a_stale_index_and_a_pointer_is_recognised(tiny, tmp_path):
    checkpoint = Checkpoint(copy_with(tiny, tmp_path / "m"))
    (checkpoint.folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone"}}')
    [weights] = checkpoint.weight_files()
    weights.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(StartupError, match="git lfs pull"):
        checkpoint.weight_files()
