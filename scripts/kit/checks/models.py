"""The models that are timed, as configs for `--load-format random`, and what they cost."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from splitserve.bench.settings import LLAMA_8B

Config = dict[str, Any]

_SHARED = {"head_dim": 128, "max_position_embeddings": 16384, "dtype": "bfloat16"}
_QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_MODELS: dict[str, Config] = {"8b": LLAMA_8B | _SHARED, "30b-a3b": _QWEN3_30B_A3B | _SHARED}
NARROW = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 256}
_FOR_A_CPU = NARROW | {"num_hidden_layers": 2, "num_attention_heads": 8}
_FEW_EXPERTS = {"num_experts": 16, "moe_intermediate_size": 64}
# Of most matrices, of the value and down projections, and of the head.
_BITS = {"none": (16, 16, 16), "fp8": (8, 8, 8), "int4": (4.25, 5.25, 6.25)}


def model_config(name: str, device: str) -> Config:
    config = _MODELS[name]
    if device == "cuda":
        return config
    return config | _FOR_A_CPU | (_FEW_EXPERTS if "num_experts" in config else {})


def save(config: Config, folder: Path) -> Path:
    """With a word for every id, so that the router has text to stream."""
    (folder / "config.json").write_text(json.dumps(config))
    words = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    words += [f"Ġw{id}" for id in range(len(words), config["vocab_size"])]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({w: n for n, w in enumerate(words)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def weights_per_token(config: Config) -> int:
    """Those that decoding one token reads. Of the embedding, that is only a row."""
    return _layer_weights(config) + int(config["hidden_size"] * config["vocab_size"])


def bytes_per_token(config: Config, quantize: str) -> float:
    """Of `weights_per_token`, without the few bytes of each row's own scales."""
    down = config.get("num_experts_per_tok", 0) * config.get("moe_intermediate_size", 0)
    rows = config["num_key_value_heads"] * config["head_dim"] + (
        down or config["intermediate_size"]
    )
    in_layers = _layer_weights(config)
    spared = config["num_hidden_layers"] * config["hidden_size"] * rows
    counts = in_layers - spared, spared, weights_per_token(config) - in_layers
    return float(sum(n * bits for n, bits in zip(counts, _BITS[quantize], strict=True)) / 8)


def prompt_flops(config: Config, tokens: int) -> int:
    """Attention is causal, and only the last token has logits."""
    width = config["num_hidden_layers"] * config["num_attention_heads"] * config["head_dim"]
    attention = 4 * width * tokens * (tokens + 1) // 2
    return int(2 * ((tokens - 1) * _layer_weights(config) + weights_per_token(config)) + attention)


def _layer_weights(config: Config) -> int:
    heads = 2 * (config["num_attention_heads"] + config["num_key_value_heads"])
    mlp = 3 * config["intermediate_size"]
    if experts := config.get("num_experts"):
        mlp = experts + 3 * config["num_experts_per_tok"] * config["moe_intermediate_size"]
    rows = heads * config["head_dim"] + mlp
    return int(config["num_hidden_layers"] * config["hidden_size"] * rows)
