"""Small random checkpoints, saved by `transformers`."""

import contextlib
import copy
import json
import os
import shutil

import safetensors.torch
import tokenizers
import torch
import transformers

from splitserve import TensorShard

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 331  # beyond the tokenizer's, as Qwen's is, and no multiple of anything
CONTEXT = 1024
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role not in ('system', 'user', 'assistant') %}"
    "{{ raise_exception('unknown role ' + message.role) }}{% endif %}"
    "{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_CORPUS = ["the quick brown fox jumps over the lazy dog, and the user thanks the assistant"] * 4

_EVERY_FAMILY = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ATTENTION = {"intermediate_size": 101, "num_attention_heads": 6, "num_key_value_heads": 2}
_DENSE = _ATTENTION | {"num_hidden_layers": 3}
_DELTA_NET = _DENSE | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"], "head_dim": 24,
    "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 14,
    "linear_value_head_dim": 20,
}  # fmt: skip
_GATED_EXPERTS = {
    "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 37,
    "shared_expert_intermediate_size": 53,
}  # fmt: skip
_LATENT = _DENSE | {
    "num_key_value_heads": 6, "q_lora_rank": 40, "kv_lora_rank": 28, "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 8, "v_head_dim": 10,
}  # fmt: skip
_GROUPED_EXPERTS = {
    "first_k_dense_replace": 1, "n_routed_experts": 6, "num_experts_per_tok": 3, "n_group": 3,
    "topk_group": 2, "moe_intermediate_size": 37,
}  # fmt: skip
# With few heads, many scores would be exactly 0, and `transformers` breaks ties in no fixed way.
_INDEXER = {"index_topk": 11, "index_n_heads": 19, "index_head_dim": 12}
_SHORT_YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 16}
_GEMMA = _DENSE | {
    "head_dim": 16, "sliding_window": 24, "final_logit_softcapping": 9.0,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}  # fmt: skip
TINY = {
    "llama": _DENSE,
    "mistral": _DENSE,
    "qwen2": _DENSE,
    "qwen3": _DENSE,
    "mixtral": _DENSE | {"num_local_experts": 5, "num_experts_per_tok": 2},
    "qwen3_moe": _DENSE | {
        "head_dim": 16, "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 37,
        "norm_topk_prob": True,
    },
    "deepseek_v3": _LATENT | _GROUPED_EXPERTS,
    "deepseek_v32": _LATENT | _GROUPED_EXPERTS | _INDEXER,
    # Of two stages or three, the last begins with a layer that reuses a choice.
    "glm_moe_dsa": _LATENT | _GROUPED_EXPERTS | _INDEXER | {
        "num_hidden_layers": 4, "indexer_types": ["full", "full", "shared", "shared"]},
    # Neither rate divides the other, nor most block sizes.
    "deepseek_v4": _INDEXER | {
        "num_hidden_layers": 4, "compress_ratios": [128, 4, 0, 4], "compress_rate_csa": 3,
        "compress_rate_hca": 10, "index_topk": 5, "sliding_window": 10, "num_attention_heads": 10,
        "head_dim": 16, "qk_rope_head_dim": 6, "q_lora_rank": 40, "o_groups": 5, "o_lora_rank": 14,
        "hc_mult": 3, "num_hash_layers": 1, "n_routed_experts": 6, "num_experts_per_tok": 3,
        "moe_intermediate_size": 37, "swiglu_limit": 1.5,
    },
    "kimi_linear": _LATENT | {
        "q_lora_rank": None, "pad_token_id": 0, "num_experts": 5, "num_experts_per_token": 2,
        "moe_intermediate_size": 37, "linear_attn_config": {
            "num_heads": 6, "head_dim": 20, "kda_layers": [1, 3], "full_attn_layers": [2]},
    },
    "mimo_v2_flash": _DENSE | {
        "num_attention_heads": 8, "head_dim": 18, "v_head_dim": 10, "sliding_window_size": 18,
        "n_routed_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 37,
    },
    "deepseek_v2": _LATENT | _GROUPED_EXPERTS | {
        "topk_method": "group_limited_greedy", "routed_scaling_factor": 1.7},
    "glm4_moe": _DENSE | _GROUPED_EXPERTS | {
        "head_dim": 20, "attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 1.7},
    "gpt_oss": _DENSE | {
        "head_dim": 14, "sliding_window": 19, "num_local_experts": 5, "num_experts_per_tok": 2,
        "swiglu_limit": 1.5},
    "minimax_m2": _DENSE | {
        "head_dim": 14, "rotary_dim": 8, "num_local_experts": 5, "num_experts_per_tok": 2},
    "ministral3": _DENSE | {"head_dim": 14, "rope_parameters": _SHORT_YARN | {
        "rope_theta": 500.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}},
    "gemma2": _GEMMA | {"query_pre_attn_scalar": 12, "attn_logit_softcapping": 3.0},
    # With a tower, `transformers` would leave out a cap on the logits.
    "gemma3_text": _GEMMA | {"query_pre_attn_scalar": 200, "final_logit_softcapping": None},
    # No published model has all of these at once.
    "gemma4_text": _GEMMA | {
        "num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3,
        "head_dim": 8, "num_key_value_heads": 3, "global_head_dim": 16,
        "num_global_key_value_heads": 2, "attention_k_eq_v": True, "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True, "hidden_size_per_layer_input": 10,
        "vocab_size_per_layer_input": VOCAB_SIZE, "enable_moe_block": True, "num_experts": 5,
        "top_k_experts": 2, "moe_intermediate_size": 37,
    },
    "llama4_text": _DENSE | {
        "head_dim": 16, "attention_chunk_size": 22, "no_rope_layer_interval": 2, "floor_scale": 10,
        "intermediate_size": 37, "intermediate_size_mlp": 101, "num_local_experts": 5,
        "moe_layers": [0, 2],
    },
    "phi3": _DENSE | {
        "pad_token_id": 0, "partial_rotary_factor": 0.5, "original_max_position_embeddings": 512,
    },
    "smollm3": _DENSE | {"pad_token_id": 0, "no_rope_layer_interval": 2},
    "mamba2": {
        "num_hidden_layers": 3, "num_heads": 6, "head_dim": 24, "n_groups": 2, "state_size": 16,
        "chunk_size": 32, "pad_token_id": 0,
    },
    # Of three stages, the first has no attention layer and the second no Mamba layer.
    "nemotron_h": _ATTENTION | {
        "hybrid_override_pattern": "M-M*E*M*E", "head_dim": 12, "mamba_num_heads": 6,
        "mamba_head_dim": 20, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 32,
        "n_routed_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 37,
        "moe_shared_expert_intermediate_size": 53, "routed_scaling_factor": 1.5,
    },
    "qwen3_next": _DELTA_NET | _GATED_EXPERTS,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _GATED_EXPERTS,
    "lfm2": _DENSE | {"full_attn_idxs": [1], "block_multiple_of": 7},
    "granitemoehybrid": _DENSE | {
        "layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope",
        "mamba_n_heads": 6, "mamba_d_state": 16, "mamba_chunk_size": 32, "intermediate_size": 37,
        "shared_intermediate_size": 53, "num_local_experts": 5, "num_experts_per_tok": 2,
        "embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.7,
        "logits_scaling": 0.8,
    },
}  # fmt: skip
_TOWER = {
    "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2,
}  # fmt: skip
_QWEN_TOWER = {"depth": 1, "num_heads": 2, "out_hidden_size": 72, "num_position_embeddings": 4}
# For each multimodal type: its text model in `TINY`, and what else keeps its vision tower small.
WITH_TOWERS = {
    "gemma3": ("gemma3_text", {}),
    "gemma4": ("gemma4_text", {"num_key_value_heads": 2, "position_embedding_size": 4}),
    "kimi_k25": ("deepseek_v3", {"pos_emb_height": 2, "pos_emb_width": 2}),
    "llama4": ("llama4_text", {
        "vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8}),
    "mistral3": ("mistral", {}),
    "qwen3_5": ("qwen3_5_text", _QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_TOWER),
    "qwen3_vl": ("qwen3", _QWEN_TOWER),
    "qwen3_vl_moe": ("qwen3_moe", _QWEN_TOWER),
}  # fmt: skip


def tiny_config(family, **overrides):
    """With a tower, the `overrides` are keys of the text model, and may set its `model_type`."""
    sizes, tower = WITH_TOWERS.get(family, (family, None))
    model_type = overrides.pop("model_type", sizes)
    options = _EVERY_FAMILY | TINY.get(model_type, TINY[sizes]) | overrides
    text = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(options))
    if tower is None:
        return text
    tied = getattr(text, "tie_word_embeddings", False)
    return transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=_TOWER | tower, tie_word_embeddings=tied
    )


def auto_model(config):
    if hasattr(config, "text_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def tiny_tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(_CORPUS, trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def save_tiny_checkpoint(
    folder, family, seed=0, max_shard_size="1GB", published_names=True, **overrides
):
    """`overrides` are config keys. Without `published_names`, tensors are saved as held."""
    config = tiny_config(family, **overrides)
    torch.manual_seed(seed)
    model = auto_model(config).from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            randomise(name, parameter)
            if family.startswith("gemma4") and "q_norm" in name:
                parameter *= len(parameter) ** -0.5  # nothing else scales its scores
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(std=0.2)
            elif name.endswith("layer_scalar"):
                buffer.uniform_(0.3, 1.2)
            elif name.endswith("tid2eid"):
                experts = torch.rand(len(buffer), config.n_routed_experts).argsort()
                buffer.copy_(experts[:, : buffer.shape[1]])
    model.save_pretrained(
        folder, max_shard_size=max_shard_size, save_original_format=published_names
    )
    tiny_tokenizer().save_pretrained(folder)
    return folder


def randomise(name, parameter):
    """With the default weights the output hardly depends on the context, and the default biases
    and norms would hide a loader that skips them.
    """
    if "norm" in name or name.endswith(("router.scale", "per_expert_scale")):
        parameter.uniform_(0.5, 1.5)
    elif name.endswith("A_log"):
        # With steps near 1, a state lasts for 7 to 400 tokens.
        parameter.uniform_(-6, -2)
    else:
        parameter.normal_(std=1.5 * (parameter.shape or [1])[-1] ** -0.5)


def copy_with(source, target, file="config.json", **changes):
    shutil.copytree(source, target)
    path = target / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return target


@contextlib.contextmanager
def edited_weights(folder):
    path = folder / "model.safetensors"
    # They load in a random order, which would undo the seed of whatever draws for each.
    tensors = dict(sorted(safetensors.torch.load(path.read_bytes()).items()))
    yield tensors
    safetensors.torch.save_file(tensors, path)


def flip_one_bit(folder):
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-400, os.SEEK_END)
        [byte] = file.read(1)
        file.seek(-400, os.SEEK_END)
        file.write(bytes([byte ^ 1]))
    return folder


def retrained(source, folder, seed=0):
    """The same model, with every matrix a little changed."""
    generator = torch.Generator().manual_seed(seed)
    with edited_weights(copy_with(source, folder)) as tensors:
        for name, tensor in tensors.items():
            if tensor.ndim > 1 and tensor.is_floating_point():
                tensors[name] = tensor * (1 + 0.3 * torch.randn(tensor.shape, generator=generator))
    return folder


def sharded(folder, ranks):
    """For each rank of a trainer. Tensors are cut along one axis after another, or replicated."""
    parts = [{} for _ in range(ranks)]
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for number, (name, tensor) in enumerate(tensors.items()):
        axis, start = number % (tensor.ndim + 1), [0] * (tensor.ndim + 1)
        pieces = [tensor] * ranks if axis == tensor.ndim else tensor.tensor_split(ranks, axis)
        for part, piece in zip(parts, pieces, strict=True):
            part[name] = TensorShard(piece, start[:-1], tensor.shape)
            start[axis] += piece.shape[min(axis, tensor.ndim - 1)]
    return parts
