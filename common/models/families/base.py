"""The config keys that dense decoders share. Defaults are those of `transformers`."""

from abc import abstractmethod
from typing import Any, Literal, Self

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from splitserve.common.dtypes import WEIGHT_DTYPES
from splitserve.common.models.rope import Rope
from splitserve.common.models.spec import AttentionSpec, LayerSpec, ModelSpec


class DecoderConfig(BaseModel):
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope_parameters: Rope
    dtype: str | None = None
    # Listed so that any other value is refused by name.
    hidden_act: Literal["silu", "swish"] = "silu"
    quantization_config: None = None
    rope_interleaved: Literal[False] = False
    is_causal: Literal[True] = True
    dual_chunk_attention_config: None = None

    @abstractmethod
    def layer(self, index: int) -> LayerSpec: ...

    def attention(self, **options: Any) -> AttentionSpec:
        return AttentionSpec(
            query_heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=self.head_dim or self.hidden_size // self.num_attention_heads,
            **options,
        )

    def spec(self) -> ModelSpec:
        return ModelSpec(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            layers=tuple(map(self.layer, range(self.num_hidden_layers))),
            norm_eps=self.rms_norm_eps,
            rope=self.rope_parameters,
            tied_embeddings=self.tie_word_embeddings,
            context=self.rope_parameters.context(self.max_position_embeddings),
            dtype=self.dtype if self.dtype in WEIGHT_DTYPES else "float32",
        )

    @model_validator(mode="before")
    @classmethod
    def _read_older_spellings(cls, config: dict[str, Any]) -> dict[str, Any]:
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if isinstance(rope, dict):
            longest = config.get("max_position_embeddings")
            longest = longest or cls.model_fields["max_position_embeddings"].default
            rope = {
                "rope_type": rope.get("type", "default"),
                "rope_theta": config.get("rope_theta") or 10000,
                "partial_rotary_factor": config.get("partial_rotary_factor") or 1,
                "original_max_position_embeddings": longest,
            } | {key: value for key, value in rope.items() if value is not None}
        return {"dtype": config.get("torch_dtype"), **config, "rope_parameters": rope}

    @model_validator(mode="after")
    def _heads_fit_together(self) -> Self:
        heads = self.attention()
        if heads.query_heads % heads.kv_heads:
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        if heads.head_dim % 2 or not heads.head_dim:
            raise ValueError(f"head_dim must be even, and is {heads.head_dim}")
        return self


class WindowedLayersConfig(DecoderConfig):
    """For families in which some layers slide and others see everything."""

    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096
    max_window_layers: NonNegativeInt = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def window(self, index: int) -> int | None:
        if self.layer_types is None:
            slides = index >= self.max_window_layers
        else:
            slides = self.layer_types[index] == "sliding_attention"
        return self.sliding_window if slides and self.use_sliding_window else None

    @model_validator(mode="after")
    def _every_layer_has_a_type(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        return self
