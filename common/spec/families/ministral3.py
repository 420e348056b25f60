"""Ministral 3 and Devstral 2: Mistral, with queries that grow with their position."""

from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import AliasPath, Field, PositiveInt

from splitserve.common.spec.families.base import Multiplier
from splitserve.common.spec.families.mistral import MistralConfig
from splitserve.common.spec.model import LayerSpec, QueryScaling


class Ministral3Config(MistralConfig):
    default_rope: ClassVar = {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16,
        "mscale": 1,
        "mscale_all_dim": 1,
        "original_max_position_embeddings": 16384,
        "llama_4_scaling_beta": 0.1,
    }

    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 262144
    rms_norm_eps: Multiplier = 1e-5
    sliding_window: PositiveInt | None = None
    beta: Annotated[float, Field(ge=0, allow_inf_nan=False)] = Field(
        validation_alias=AliasPath("rope_parameters", "llama_4_scaling_beta")
    )
    period: PositiveInt = Field(
        validation_alias=AliasPath("rope_parameters", "original_max_position_embeddings")
    )

    def layer(self, index: int) -> LayerSpec:
        scaling = QueryScaling(self.beta, self.period)
        attention = self.attention(window=self.sliding_window, query_scaling=scaling)
        return replace(super().layer(index), mixer=attention)
