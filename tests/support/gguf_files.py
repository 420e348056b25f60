"""Small GGUF files, written with the `gguf` package as llama.cpp's converter lays them out."""

import json
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

from tests.support.checkpoints import CHAT_TEMPLATE, edited_weights, save_tiny_checkpoint

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mixtral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
}
# Where a block has its float16 scales, for the types that the package cannot quantise to.
_K_SCALES = {"Q4_K": slice(0, 4), "Q5_K": slice(0, 4), "Q6_K": slice(208, 210)}


def quantise(values, kind):
    """The bytes of each row. K-quants are random, with weights of about the same size."""
    if kind not in _K_SCALES:
        return gguf.quantize(values, Type[kind])
    random, size = np.random.default_rng(values.view(np.uint32).sum()), gguf.GGML_QUANT_SIZES
    shape = *values.shape[:-1], values.shape[-1] // 256
    blocks = random.integers(256, size=(*shape, size[Type[kind]][1]), dtype=np.uint8)
    top = 2 ** int(kind[1])
    units = [1 / top / 20] if kind == "Q6_K" else [1 / top / 13, 1 / 26]
    scales = random.uniform(0.5, 1, (*shape, len(units))) * units * values.std()
    blocks[..., _K_SCALES[kind]] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


class TinyGguf:
    """`folder` has the same weights, dequantised by the package, for `transformers`.

    Change `metadata` and `tensors` to write a file that is wrong.
    """

    def __init__(self, folder, family="llama", types=None, **overrides):
        """`types` gives the type of the matrices whose names match each pattern. Default: F32."""
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
        sizes |= {"moe_intermediate_size": 32} if family == "qwen3_moe" else {}
        sizes |= {"head_dim": 24} if family == "qwen3" else {}
        self.folder = save_tiny_checkpoint(
            folder, family, **sizes | {"num_hidden_layers": 2} | overrides
        )
        self._config = json.loads((folder / "config.json").read_text())
        self._architecture = gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[family]]
        self.metadata = self._config_metadata() | self._tokenizer_metadata()
        self.tensors = {}  # name: (bytes of each row, type)
        names = gguf.get_tensor_name_map(_ARCHITECTURES[family], self._config["num_hidden_layers"])
        with edited_weights(folder) as weights:
            for ours, weight in sorted(weights.items()):
                stacked = re.sub(r"\.experts\.\d+", ".experts", ours)
                stacked = re.sub(
                    r"model\.(.*)block_sparse_moe(\.experts)", r"\1feed_forward\2", stacked
                )
                name = names.get_name(stacked, try_suffixes=[".weight", ".bias"])
                kinds = [
                    kind for pattern, kind in (types or {}).items() if re.search(pattern, name)
                ]
                is_matrix = weight.ndim == 2 and "gate_inp" not in name
                kind = kinds[0] if kinds and is_matrix else "F32"
                data = quantise(weight.numpy(), kind)
                weights[ours] = torch.tensor(gguf.dequantize(data, Type[kind]))
                data = self._paired(name, data)
                if stacked != ours:
                    data = np.stack([*self.tensors.get(name, [[]])[0], data])
                self.tensors[name] = data, kind

    def write(self, path, tensors_in_a_part=0):
        """Returns the first part."""
        path.parent.mkdir(parents=True, exist_ok=True)
        metadata = dict(self.metadata)
        architecture = metadata.pop("general.architecture", self._architecture)
        writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_in_a_part)
        for key, value in metadata.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=Type[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]

    def _paired(self, name, data):
        match = re.search(r"attn_([qk])\.", name)
        if self._architecture != "llama" or not match:
            return data
        heads = self._config["num_attention_heads" if match[1] == "q" else "num_key_value_heads"]
        halves = np.arange(len(data)).reshape(heads, 2, -1)
        return data[np.stack([halves[:, 0], halves[:, 1]], axis=-1).flatten()]

    def _config_metadata(self):
        config = self._config
        values = {
            "block_count": config["num_hidden_layers"],
            "context_length": config["max_position_embeddings"],
            "embedding_length": config["hidden_size"],
            "feed_forward_length": config["intermediate_size"],
            "attention.head_count": config["num_attention_heads"],
            "attention.head_count_kv": config["num_key_value_heads"],
            "attention.key_length": config.get("head_dim"),
            "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
            "rope.freq_base": float(config["rope_parameters"]["rope_theta"]),
            "expert_count": config.get("num_local_experts", config.get("num_experts")),
            "expert_used_count": config.get("num_experts_per_tok"),
            "expert_feed_forward_length": config.get("moe_intermediate_size"),
        }
        return {f"{self._architecture}.{key}": value for key, value in values.items() if value}

    def _tokenizer_metadata(self):
        tokenizer = json.loads((self.folder / "tokenizer.json").read_text())
        return vocabulary_metadata(tokenizer, self._config["vocab_size"], "gpt-2") | {
            "tokenizer.ggml.bos_token_id": 1,
            "tokenizer.ggml.eos_token_id": 2,
            "tokenizer.ggml.add_bos_token": True,
            "tokenizer.chat_template": CHAT_TEMPLATE,
        }


def vocabulary_metadata(tokenizer, size, pre):
    """From the content of a byte-level tokenizer.json."""
    tokens = {n: (token, TokenType.NORMAL) for token, n in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        tokens[added["id"]] = added["content"], kind
    padded = [tokens.get(n, (f"[PAD{n}]", TokenType.UNUSED)) for n in range(size)]
    merges = [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [token for token, _ in padded],
        "tokenizer.ggml.token_type": [int(kind) for _, kind in padded],
        "tokenizer.ggml.merges": merges,
    }
