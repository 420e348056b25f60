"""Qwen3.5 and 3.6 with experts: those of Qwen3-Next, in every layer."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from splitserve.common.spec.families.qwen3_next import Qwen3NextConfig


class Qwen35MoeConfig(Qwen3NextConfig):
    interleaved_projections = False

    num_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: Literal[True] = True
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: Annotated[list[int], Field(max_length=0)] | None = None
    intermediate_size: PositiveInt = 1  # no layer is dense, so published configs have none
