"""Values and weight names of published checkpoints, which are too large to run here."""

import json
import math
import re

import pytest
import transformers

from splitserve.common.spec.model import CONV_X, KV, AttentionSpec, MoeSpec
from splitserve.common.spec.registry import read_spec
from tests.support.checkpoints import edited_weights, save_tiny_checkpoint

NEMOTRON = {
    "model_type": "nemotron_h", "architectures": ["NemotronHForCausalLM"], "vocab_size": 131072,
    "attention_bias": False, "conv_kernel": 4, "expand": 2, "layer_norm_epsilon": 1e-05,
    "mamba_hidden_act": "silu", "mamba_proj_bias": False, "mlp_bias": False,
    "mlp_hidden_act": "relu2", "n_groups": 8, "ssm_state_size": 128, "sliding_window": None,
    "residual_in_fp32": False, "use_bias": False, "use_conv_bias": True, "torch_dtype": "bfloat16",
}  # fmt: skip
NEMOTRON_3_NANO = NEMOTRON | {
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "num_hidden_layers": 52, "hidden_size": 2688, "intermediate_size": 1856, "head_dim": 128,
    "num_attention_heads": 32, "num_key_value_heads": 2, "mamba_num_heads": 64,
    "mamba_head_dim": 64, "mamba_ssm_cache_dtype": "float32", "max_position_embeddings": 262144,
    "moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712, "n_group": 1,
    "topk_group": 1, "n_routed_experts": 128, "n_shared_experts": 1, "norm_topk_prob": True,
    "num_experts_per_tok": 6, "routed_scaling_factor": 2.5, "rope_theta": 10000,
    "partial_rotary_factor": 1.0, "norm_eps": 1e-05,
}  # fmt: skip
CONFIGS = {
    "Nemotron-H-8B": NEMOTRON | {
        "hybrid_override_pattern": "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-",
        "num_hidden_layers": 52, "hidden_size": 4096, "intermediate_size": 21504,
        "attention_head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 8,
        "mamba_num_heads": 128, "mamba_head_dim": 64, "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-05,
    },
    "Nemotron-Nano-9B-v2": NEMOTRON | {
        "hybrid_override_pattern": "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-",
        "num_hidden_layers": 56, "hidden_size": 4480, "intermediate_size": 15680, "head_dim": 128,
        "num_attention_heads": 40, "num_key_value_heads": 8, "mamba_num_heads": 128,
        "mamba_head_dim": 80, "mamba_num_groups": 8, "mamba_state_dim": 128,
        "max_position_embeddings": 131072,
    },
    "Nemotron-3-Nano-30B-A3B": NEMOTRON_3_NANO,
    "Nemotron-3-Super-120B": NEMOTRON_3_NANO | {
        "hybrid_override_pattern": "MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*"
                                   "EMEMEMEMEM*EMEMEMEM*EMEMEMEME",
        "num_hidden_layers": 88, "hidden_size": 4096, "intermediate_size": 2688,
        "mamba_num_heads": 128, "moe_intermediate_size": 2688, "moe_latent_size": 1024,
        "moe_shared_expert_intermediate_size": 5376, "n_routed_experts": 512,
        "num_experts_per_tok": 22, "routed_scaling_factor": 5.0, "num_nextn_predict_layers": 1,
        "mtp_hybrid_override_pattern": "*E", "time_step_limit": [0.0, math.inf],
    },
    "granite-4.0-h-tiny": {
        "model_type": "granitemoehybrid", "architectures": ["GraniteMoeHybridForCausalLM"],
        "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4, "vocab_size": 100352,
        "attention_bias": False, "attention_multiplier": 0.0078125, "embedding_multiplier": 12,
        "hidden_act": "silu", "hidden_size": 1536, "intermediate_size": 512, "logits_scaling": 6,
        "mamba_conv_bias": True, "mamba_d_conv": 4, "mamba_d_head": 64, "mamba_d_state": 128,
        "mamba_expand": 2, "mamba_n_groups": 1, "mamba_n_heads": 48, "mamba_proj_bias": False,
        "max_position_embeddings": 131072, "normalization_function": "rmsnorm",
        "num_attention_heads": 12, "num_experts_per_tok": 6, "num_hidden_layers": 40,
        "num_key_value_heads": 4, "num_local_experts": 64, "position_embedding_type": "nope",
        "residual_multiplier": 0.22, "rms_norm_eps": 1e-05, "rope_scaling": None,
        "rope_theta": 10000, "shared_intermediate_size": 1024, "tie_word_embeddings": True,
        "torch_dtype": "bfloat16",
    },
    "Qwen3.5-35B-A3B": {
        "model_type": "qwen3_5_moe", "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "text_config": {
            "model_type": "qwen3_5_moe_text", "dtype": "bfloat16", "vocab_size": 248320,
            "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16,
            "full_attention_interval": 4, "attn_output_gate": True, "mlp_only_layers": [],
            "max_position_embeddings": 262144, "mamba_ssm_dtype": "float32",
            "rope_parameters": {
                "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
                "mrope_interleaved": True, "mrope_section": [11, 11, 10]}}},
    "LFM2-1.2B": {
        "model_type": "lfm2", "torch_dtype": "bfloat16", "vocab_size": 65536, "hidden_size": 2048,
        "num_hidden_layers": 16, "num_attention_heads": 32, "block_ff_dim": 12288,
        "block_use_swiglu": True, "full_attn_idxs": [2, 5, 8, 10, 12, 14], "rope_theta": 1e6},
    "Mamba-Codestral-7B": {
        "model_type": "mamba2", "architectures": ["Mamba2ForCausalLM"], "vocab_size": 32768,
        "hidden_size": 4096, "intermediate_size": 8192, "num_hidden_layers": 64, "num_heads": 128,
        "head_dim": 64, "n_groups": 8, "state_size": 128, "expand": 2, "conv_kernel": 4,
        "norm_before_gate": True, "rms_norm": True, "residual_in_fp32": True, "use_bias": False,
        "use_conv_bias": True, "time_step_limit": [0.0, math.inf], "torch_dtype": "bfloat16",
    },
    "Mixtral-8x7B": {
        "model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "vocab_size": 32000,
        "hidden_act": "silu", "hidden_size": 4096, "intermediate_size": 14336,
        "max_position_embeddings": 32768, "num_attention_heads": 32, "num_experts_per_tok": 2,
        "num_hidden_layers": 32, "num_key_value_heads": 8, "num_local_experts": 8,
        "rms_norm_eps": 1e-05, "rope_theta": 1000000.0, "sliding_window": None,
        "torch_dtype": "bfloat16",
    },
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "vocab_size": 151936,
        "attention_bias": False, "decoder_sparse_step": 1, "head_dim": 128, "hidden_size": 2048,
        "intermediate_size": 6144, "max_position_embeddings": 40960, "max_window_layers": 48,
        "mlp_only_layers": [], "moe_intermediate_size": 768, "norm_topk_prob": True,
        "num_attention_heads": 32, "num_experts": 128, "num_experts_per_tok": 8,
        "num_hidden_layers": 48, "num_key_value_heads": 4, "rms_norm_eps": 1e-06,
        "rope_scaling": None, "rope_theta": 1000000.0, "sliding_window": None,
        "torch_dtype": "bfloat16",
    },
    "DeepSeek-V3.1": {
        "model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"],
        "vocab_size": 129280, "attention_bias": False, "ep_size": 1, "first_k_dense_replace": 3,
        "hidden_size": 7168, "intermediate_size": 18432, "kv_lora_rank": 512,
        "max_position_embeddings": 163840, "moe_intermediate_size": 2048, "moe_layer_freq": 1,
        "n_group": 8, "n_routed_experts": 256, "n_shared_experts": 1, "norm_topk_prob": True,
        "num_attention_heads": 128, "num_experts_per_tok": 8, "num_hidden_layers": 61,
        "num_key_value_heads": 128, "num_nextn_predict_layers": 1, "q_lora_rank": 1536,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "rms_norm_eps": 1e-06,
        "quantization_config": {"activation_scheme": "dynamic", "fmt": "e4m3",
            "quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"},
        "rope_scaling": {"beta_fast": 32, "beta_slow": 1, "factor": 40, "mscale": 1.0,
            "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096, "type": "yarn"},
        "rope_theta": 10000, "routed_scaling_factor": 2.5, "scoring_func": "sigmoid",
        "topk_group": 4, "topk_method": "noaux_tc", "torch_dtype": "bfloat16",
    },
}  # fmt: skip


@pytest.mark.parametrize(
    ("name", "attention", "recurrent", "mixtures", "experts", "kv_per_token", "state", "context"),
    [
        ("Nemotron-H-8B", 4, 24, 0, 0, 2048, 128 * 64 * 128 + 3 * 10240, 8192),
        ("Nemotron-Nano-9B-v2", 4, 27, 0, 0, 2048, 128 * 80 * 128 + 3 * 12288, 131072),
        ("Nemotron-3-Nano-30B-A3B", 6, 23, 23, 128, 512, 64 * 64 * 128 + 3 * 6144, 262144),
        ("Nemotron-3-Super-120B", 8, 40, 40, 512, 512, 128 * 64 * 128 + 3 * 10240, 262144),
        ("granite-4.0-h-tiny", 4, 36, 40, 64, 1024, 48 * 64 * 128 + 3 * 3328, 131072),
        ("Mamba-Codestral-7B", 0, 64, 0, 0, 0, 128 * 64 * 128 + 3 * 10240, 32768),
        ("Qwen3.5-35B-A3B", 10, 30, 40, 256, 1024, 32 * 128 * 128 + 3 * 8192, 262144),
        ("LFM2-1.2B", 6, 10, 0, 0, 1024, 2 * 2048, 128000),
        ("Mixtral-8x7B", 32, 0, 32, 8, 2048, 0, 32768),
        ("Qwen3-30B-A3B", 48, 0, 48, 128, 1024, 0, 40960),
        ("DeepSeek-V3.1", 61, 0, 58, 256, 576, 0, 163840),
    ],
)
def test_layers_and_what_one_of_them_caches(
    name, attention, recurrent, mixtures, experts, kv_per_token, state, context
):
    spec = read_spec(CONFIGS[name])
    sizes = {
        key: (kept.groups if kept.per_group else kept.heads) * kept.planes * kept.width
        for layer in spec.layers
        for key, kept in layer.states.items()
    }
    assert sum(KV in layer.states for layer in spec.layers) == attention
    assert sum(CONV_X in layer.states for layer in spec.layers) == recurrent
    assert sum(isinstance(layer.mlp, MoeSpec) for layer in spec.layers) == mixtures
    assert (sizes.pop(KV, 0), sum(sizes.values())) == (kv_per_token, state)
    assert (spec.experts, spec.context, spec.dtype) == (experts, context, "bfloat16")


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_reads_the_same_once_transformers_has_saved_it_again(tmp_path, name):
    published = json.dumps(CONFIGS[name])  # with a bare Infinity
    (tmp_path / "config.json").write_text(published)
    saved = transformers.AutoConfig.from_pretrained(tmp_path).to_json_string()
    assert read_spec(json.loads(saved)) == read_spec(json.loads(published))


@pytest.mark.parametrize("name", ["Nemotron-3-Nano-30B-A3B", "granite-4.0-h-tiny"])
def test_a_rope_theta_alone_does_not_make_a_hybrid_rotate(name):
    mixers = [layer.mixer for layer in read_spec(CONFIGS[name]).layers]
    assert {mixer.rope for mixer in mixers if isinstance(mixer, AttentionSpec)} == {None}


def test_deepseek_scales_its_scores_and_not_its_rotations():
    spec = read_spec(CONFIGS["DeepSeek-V3.1"])
    attention = spec.layers[0].mixer
    assert attention.scale == pytest.approx(0.135234, abs=1e-6)
    assert (attention.rope.amplitude(), attention.interleaved) == (1, True)
    assert spec.weight_format.weight_block_size == (128, 128)


def test_the_older_key_for_nemotrons_head_width_counts():
    spec = read_spec(CONFIGS["Nemotron-H-8B"] | {"attention_head_dim": 64})
    assert spec.layers[7].mixer.head_dim == 64


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("mamba2", "backbone.embeddings.weight backbone.norm_f.weight backbone.layers.N.mixer.D"),
        ("qwen3_5", "model.language_model.layers.N.linear_attn.in_proj_qkv.weight"),
        ("qwen3_next", "model.layers.N.mlp.experts.N.gate_proj.weight"),
        ("mixtral", "model.layers.N.block_sparse_moe.experts.N.w3.weight"),
        ("gpt_oss", "model.layers.N.mlp.experts.down_proj_bias model.layers.N.mlp.router.bias"),
        (
            "minimax_m2",
            "model.layers.N.block_sparse_moe.e_score_correction_bias "
            "model.layers.N.block_sparse_moe.experts.N.w1.weight",
        ),
        (
            "mistral3",
            "language_model.model.layers.N.mlp.up_proj.weight language_model.lm_head.weight",
        ),
        ("qwen3_moe", "model.layers.N.mlp.experts.N.gate_proj.weight"),
        (
            "deepseek_v3",
            "model.layers.N.mlp.experts.N.up_proj.weight "
            "model.layers.N.mlp.gate.e_score_correction_bias",
        ),
        (
            "nemotron_h",
            "backbone.layers.N.mixer.experts.N.up_proj.weight backbone.layers.N.norm.weight "
            "backbone.layers.N.mixer.shared_experts.down_proj.weight backbone.norm_f.weight "
            "backbone.layers.N.mixer.gate.e_score_correction_bias",
        ),
        (
            "granitemoehybrid",
            "model.layers.N.block_sparse_moe.input_linear.weight "
            "model.layers.N.block_sparse_moe.router.layer.weight "
            "model.layers.N.shared_mlp.input_linear.weight model.layers.N.mamba.in_proj.weight",
        ),
    ],
)
def test_the_test_models_have_the_published_weight_names(tmp_path, family, names):
    """`transformers` holds these under other names, and could come to save them so."""
    with edited_weights(save_tiny_checkpoint(tmp_path, family)) as tensors:
        assert set(names.split()) <= {re.sub(r"\.\d+\.", ".N.", name) for name in tensors}
