"""The config keys that families share. Defaults are those of `transformers`."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, PositiveInt, model_validator

from splitserve.common.base.dtypes import WEIGHT_DTYPES
from splitserve.common.checkpoint.weight_formats import WeightFormat, read_weight_format
from splitserve.common.spec.model import AttentionSpec, LayerSpec, ModelNames, ModelSpec, MtpSpec
from splitserve.common.spec.rope import Rope, read_rope

Multiplier = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def spelled(default: Any, *keys: str) -> Any:
    """A field with several keys, of which the first that is present counts."""
    return Field(default, validation_alias=AliasChoices(*keys))


class ModelConfig(BaseModel):
    names: ClassVar[ModelNames] = ModelNames()

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    tie_word_embeddings: bool = False
    dtype: str | None = None
    weight_format: WeightFormat
    # Any key, for some layers only. It is listed so that it is refused by name.
    per_layer_config: dict[int, Any] | None = Field(None, max_length=0)

    @abstractmethod
    def spec(self) -> ModelSpec:
        """Raises a ValueError that names the keys, if their values do not fit together."""

    def mtp(self) -> MtpSpec | None:
        return None

    def model(self, **fields: Any) -> ModelSpec:
        return ModelSpec(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            tied_embeddings=self.tie_word_embeddings,
            dtype=self.dtype if self.dtype in WEIGHT_DTYPES else "float32",
            names=self.names,
            weight_format=self.weight_format,
            mtp=self.mtp(),
            **fields,
        )

    @model_validator(mode="before")
    @classmethod
    def _read_storage(cls, config: dict[str, Any]) -> dict[str, Any]:
        weight_format = read_weight_format(config)
        # gpt-oss names no dtype, and float32 would double its cache and its unquantised matrices.
        beside_codes = "bfloat16" if weight_format.name else None
        dtype = config.get("dtype") or config.get("torch_dtype") or beside_codes
        return config | {"dtype": dtype, "weight_format": weight_format}

    @model_validator(mode="after")
    def _values_fit_together(self) -> Self:
        self.spec()
        return self


class AttentionConfig(ModelConfig):
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt
    # Listed so that any other value is refused by name.
    is_causal: Literal[True] = True
    dual_chunk_attention_config: None = None

    def rope(self) -> Rope | None:
        return None

    def context(self) -> int:
        rope = self.rope()
        return rope.context(self.max_position_embeddings) if rope else self.max_position_embeddings

    def attention(self, **options: Any) -> AttentionSpec:
        usual: dict[str, Any] = {
            "query_heads": self.num_attention_heads,
            "kv_heads": self.num_key_value_heads or self.num_attention_heads,
            "head_dim": self.head_dim or self.hidden_size // self.num_attention_heads,
            "rope": self.rope(),
        }
        spec = AttentionSpec(**usual | options)
        if spec.query_heads % spec.kv_heads:
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        if spec.head_dim % 2 or not spec.head_dim:
            raise ValueError(f"head_dim must be even, and is {spec.head_dim}")
        if spec.rope:
            spec.rope.check(spec.head_dim)
        return spec


class DecoderConfig(AttentionConfig):
    """For families that descend from Llama: a mixer and an MLP in each layer."""

    default_theta: ClassVar[float] = 10000
    default_rope: ClassVar[dict[str, Any]] = {}  # for a config that has no scaling of its own
    default_rotary_factor: ClassVar[float | None] = None  # None if it rotates only whole heads

    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    rms_norm_eps: Multiplier = 1e-6
    rope_parameters: Rope
    hidden_act: Literal["silu", "swish"] = "silu"
    rope_interleaved: Literal[False] = False
    layer_types: Any = None  # a family that reads it says which it has

    @abstractmethod
    def layer(self, index: int) -> LayerSpec: ...

    def rope(self) -> Rope | None:
        return self.rope_parameters

    def spec(self) -> ModelSpec:
        rope = self.rope_parameters
        if rope.partial_rotary_factor != 1 and self.default_rotary_factor is None:
            raise ValueError("partial_rotary_factor must be 1 in this architecture")
        return self.model(
            layers=tuple(map(self.layer, range(self.num_hidden_layers))),
            norm_eps=self.rms_norm_eps,
            context=self.context(),
            short_context=rope.short_context(),
        )

    def layer_is(self, index: int, *kinds: str, usually: bool) -> bool:
        """Whether `layer_types` lists one of those kinds for it. Without a list, `usually`."""
        if self.layer_types is None:
            return usually
        if len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        return self.layer_types[index] in kinds

    @model_validator(mode="before")
    @classmethod
    def _read_older_rope(cls, config: dict[str, Any]) -> dict[str, Any]:
        rope = config.get("rope_scaling") or config.get("rope_parameters") or cls.default_rope
        if isinstance(rope, dict):
            longest = config.get("max_position_embeddings")
            longest = longest or cls.model_fields["max_position_embeddings"].default
            defaults = {
                "rope_theta": config.get("rope_theta") or cls.default_theta,
                "partial_rotary_factor": config.get("partial_rotary_factor")
                or cls.default_rotary_factor,
            }
            if original := config.get(key := "original_max_position_embeddings"):
                rope = rope | {key: original}
            rope = read_rope(rope, defaults, longest)
        return {**config, "rope_parameters": rope}
