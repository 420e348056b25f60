"""The keys that vision families share. Defaults are those of `transformers`."""

from abc import abstractmethod
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, FiniteFloat, PositiveInt, model_validator

from splitserve.common.spec.families.base import Multiplier
from splitserve.common.spec.vision import PixelSpec, Projector, TowerSpec, VisionSpec

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3

Means = tuple[FiniteFloat, FiniteFloat, FiniteFloat]
Deviations = tuple[Multiplier, Multiplier, Multiplier]


class ProcessorConfig(BaseModel):
    resample: Annotated[int, Field(ge=0, le=5)] = BICUBIC
    do_resize: Literal[True] = True
    do_rescale: bool = True
    rescale_factor: Multiplier = 1 / 255
    do_normalize: bool = True
    image_mean: Means = (0.5, 0.5, 0.5)
    image_std: Deviations = (0.5, 0.5, 0.5)

    def pixels(self) -> PixelSpec:
        scale = self.rescale_factor if self.do_rescale else 1
        if not self.do_normalize:
            return PixelSpec(self.resample, scale, (0, 0, 0), (1, 1, 1))
        return PixelSpec(self.resample, scale, self.image_mean, self.image_std)

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, config: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in config.items() if value is not None}


class TextConfig(BaseModel):
    """What a tower must know of the text model."""

    hidden_size: PositiveInt = 2304
    pad_token_id: int | None = 0
    use_bidirectional_attention: Any = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None


class VisionConfig(BaseModel):
    """Of config.json, with the image processor's file as `preprocessor_config`."""

    text_config: TextConfig

    @abstractmethod
    def spec(self) -> VisionSpec:
        """Raises a ValueError that names the keys, if their values do not fit together."""

    @model_validator(mode="after")
    def _values_fit_together(self) -> Self:
        self.spec()
        return self


class SiglipConfig(BaseModel):
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    num_channels: Literal[3] = 3
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 16
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: Multiplier = 1e-6

    def tower(
        self, merge: int, projector: Projector, positions: Literal["same", "buckets"]
    ) -> TowerSpec:
        return TowerSpec(
            width=self.hidden_size,
            depth=self.num_hidden_layers,
            heads=self.num_attention_heads,
            kv_heads=self.num_attention_heads,
            head_dim=self.hidden_size // self.num_attention_heads,
            mlp_width=self.intermediate_size,
            norm_eps=self.layer_norm_eps,
            patch=self.patch_size,
            merge=merge,
            projector=projector,
            positions=positions,
            table_side=self.image_size // self.patch_size,
            patch_axes=(3, self.patch_size, self.patch_size),
        )
