"""A GGUF file's architecture, as a config.json and as the tensors that it implies."""

from collections.abc import Collection, Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveInt

from splitserve.common.base.errors import StartupError
from splitserve.common.checkpoint.config import parse_config

ROPE_FACTORS = "rope_freqs.weight"
_CLASSES = {
    "llama": "Llama",
    "mixtral": "Mixtral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
}
_MODEL_TYPES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe"}


class ExpectedTensor(NamedTuple):
    name: str
    our_name: str
    shape: list[int]
    interleaved_heads: int = 0


def _key(*keys: str, default: Any = None) -> Any:
    return Field(default, validation_alias=AliasChoices(*keys))


class _Keys(BaseModel):
    """Each follows the architecture's name. Defaults are those of llama.cpp."""

    block_count: PositiveInt
    context_length: PositiveInt
    embedding_length: PositiveInt
    feed_forward_length: PositiveInt
    heads: PositiveInt = Field(alias="attention.head_count")
    kv_heads: PositiveInt | None = _key("attention.head_count_kv")
    key_length: PositiveInt | None = _key("attention.key_length")
    norm_eps: float = Field(alias="attention.layer_norm_rms_epsilon")
    expert_count: NonNegativeInt = 0
    expert_used_count: NonNegativeInt = 0
    expert_feed_forward_length: NonNegativeInt = 0
    rotated: PositiveInt | None = _key("rope.dimension_count")
    theta: float = _key("rope.freq_base", default=10000.0)
    scaling: Literal["none", "linear", "yarn"] = _key("rope.scaling.type", default="linear")
    factor: Annotated[float, Field(ge=0)] = _key(
        "rope.scaling.factor", "rope.scale_linear", default=0
    )
    original_context: PositiveInt | None = _key("rope.scaling.original_context_length")
    beta_fast: float | None = _key("rope.scaling.yarn_beta_fast")
    beta_slow: float | None = _key("rope.scaling.yarn_beta_slow")
    truncate: bool | None = _key("rope.scaling.yarn_truncate")
    # Listed so that any other value is refused by name.
    causal: Literal[True] = _key("attention.causal", default=True)
    pooling_type: Literal[0] = 0
    expert_gating_func: Literal[0, 1] = 1  # softmax
    attention_factor: Annotated[float, Field(ge=1, le=1)] = _key(
        "rope.scaling.attn_factor", default=1
    )
    rotated_weights: None = _key("prism.hadamard.version")


class Architecture:
    def __init__(self, metadata: dict[str, Any], tensors: Collection[str], where: str) -> None:
        name, kind = str(metadata.get("general.architecture")), metadata.get("general.type")
        if kind not in (None, "model"):
            raise StartupError(f"{where} is of the type {kind!r:.80}. Give a model's GGUF file.")
        if name not in _MODEL_TYPES:
            raise StartupError(
                f"{where} has the architecture {name!r:.80}, which is not supported in GGUF. "
                f"Use one of {', '.join(_MODEL_TYPES)}, or the model's safetensors checkpoint."
            )
        values = {key.removeprefix(f"{name}."): value for key, value in metadata.items()}
        self._keys = keys = parse_config(_Keys, values, where)
        self._tensors, self._interleaves = tensors, name == "llama"
        self._type = "mixtral" if name == "llama" and keys.expert_count else _MODEL_TYPES[name]
        self._head_dim = keys.key_length or keys.embedding_length // keys.heads
        self._kv_heads = keys.kv_heads or keys.heads
        self._expert_width = keys.expert_feed_forward_length or keys.feed_forward_length
        if keys.rotated not in (None, self._head_dim):
            raise StartupError(
                f"{where} rotates {keys.rotated} of a head's {self._head_dim} elements "
                "(rope.dimension_count), which is not supported. Use another model."
            )
        if keys.scaling == "yarn" and ROPE_FACTORS in tensors:
            raise StartupError(
                f"{where} has YaRN on top of {ROPE_FACTORS}, which is not supported. "
                "Use a file with one of them."
            )

    def config(self, vocab_size: int, rope_factors: list[float] | None) -> dict[str, Any]:
        keys = self._keys
        config = {
            "model_type": self._type,
            "architectures": [f"{_CLASSES[self._type]}ForCausalLM"],
            "vocab_size": vocab_size,
            "hidden_size": keys.embedding_length,
            "intermediate_size": keys.feed_forward_length,
            "num_hidden_layers": keys.block_count,
            "num_attention_heads": keys.heads,
            "num_key_value_heads": self._kv_heads,
            "head_dim": self._head_dim,
            "max_position_embeddings": keys.context_length,
            "rms_norm_eps": keys.norm_eps,
            "rope_parameters": {"rope_theta": keys.theta, **self._rope(rope_factors)},
            "tie_word_embeddings": "output.weight" not in self._tensors,
            "attention_bias": self._has_bias("attn_output"),
            "mlp_bias": self._has_bias("ffn_down"),
        }
        if keys.expert_count:
            config |= {
                "num_experts": keys.expert_count,
                "num_experts_per_tok": keys.expert_used_count,
                "moe_intermediate_size": self._expert_width,
                "norm_topk_prob": True,
            }
        return config

    def tensors(self, vocab_size: int) -> Iterator[ExpectedTensor]:
        hidden = self._keys.embedding_length
        yield ExpectedTensor("token_embd.weight", "model.embed_tokens.weight", [vocab_size, hidden])
        yield ExpectedTensor("output_norm.weight", "model.norm.weight", [hidden])
        if "output.weight" in self._tensors:
            yield ExpectedTensor("output.weight", "lm_head.weight", [vocab_size, hidden])
        if ROPE_FACTORS in self._tensors:
            yield ExpectedTensor(ROPE_FACTORS, ROPE_FACTORS, [self._head_dim // 2])
        for layer in range(self._keys.block_count):
            for module, ours, shape, heads in self._modules():
                module, ours = f"blk.{layer}.{module}", f"model.layers.{layer}.{ours}"
                yield ExpectedTensor(f"{module}.weight", f"{ours}.weight", shape, heads)
                if self._is_biased(module, shape):
                    yield ExpectedTensor(f"{module}.bias", f"{ours}.bias", shape[:1], heads)

    def _modules(self) -> Iterator[ExpectedTensor]:
        """Of one layer, with the shapes of their weights."""
        keys, hidden, head_dim = self._keys, self._keys.embedding_length, self._head_dim
        yield ExpectedTensor("attn_norm", "input_layernorm", [hidden])
        yield ExpectedTensor("ffn_norm", "post_attention_layernorm", [hidden])
        for part, heads in {"q": keys.heads, "k": self._kv_heads, "v": self._kv_heads}.items():
            shape, paired = [heads * head_dim, hidden], heads * (self._interleaves and part != "v")
            yield ExpectedTensor(f"attn_{part}", f"self_attn.{part}_proj", shape, paired)
            if self._type.startswith("qwen3") and part != "v":
                yield ExpectedTensor(f"attn_{part}_norm", f"self_attn.{part}_norm", [head_dim])
        yield ExpectedTensor("attn_output", "self_attn.o_proj", [hidden, keys.heads * head_dim])
        if experts := keys.expert_count:
            yield ExpectedTensor("ffn_gate_inp", "mlp.gate", [experts, hidden])
        width = self._expert_width if experts else keys.feed_forward_length
        for part in ("gate", "up", "down"):
            shape = [hidden, width] if part == "down" else [width, hidden]
            if experts:
                yield ExpectedTensor(
                    f"ffn_{part}_exps", f"mlp.experts.{part}_proj", [experts, *shape]
                )
            else:
                yield ExpectedTensor(f"ffn_{part}", f"mlp.{part}_proj", shape)

    def _is_biased(self, module: str, shape: list[int]) -> bool:
        if len(shape) != 2:
            return False
        if ".attn_" not in module:
            return self._has_bias("ffn_down")
        is_qkv = not module.endswith("output")
        return self._has_bias("attn_output") or (is_qkv and self._type == "qwen2")

    def _has_bias(self, module: str) -> bool:
        return f"blk.0.{module}.bias" in self._tensors

    def _rope(self, factors: list[float] | None) -> dict[str, Any]:
        keys = self._keys
        factor = 1 if keys.scaling == "none" else keys.factor or 1
        if factors is not None:
            return {"rope_type": "factors", "factors": [factor * each for each in factors]}
        if factor == 1:
            return {"rope_type": "default"}
        rope: dict[str, Any] = {"rope_type": keys.scaling, "factor": factor}
        if keys.scaling == "yarn":
            rope |= keys.model_dump(include={"beta_fast", "beta_slow", "truncate"})
            rope["original_max_position_embeddings"] = keys.original_context or keys.context_length
        return rope
