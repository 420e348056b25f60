"""Qwen3-Next: the mixers that Qwen3.5 went on to use, and experts beside a gated shared one."""

from dataclasses import replace

from pydantic import NonNegativeInt, PositiveInt

from splitserve.common.spec.families.parts import QwenExpertsConfig
from splitserve.common.spec.families.qwen3_5 import Qwen35Config
from splitserve.common.spec.model import MlpSpec, MoeSpec


class Qwen3NextConfig(Qwen35Config, QwenExpertsConfig):
    interleaved_projections = True

    num_key_value_heads: PositiveInt | None = 2
    num_experts: NonNegativeInt = 512
    num_experts_per_tok: PositiveInt = 10
    norm_topk_prob: bool = True
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512

    def mlp(self, index: int) -> MlpSpec | MoeSpec:
        if not (experts := self.experts(index)):
            return super().mlp(index)
        shared = MlpSpec(self.shared_expert_intermediate_size, module="mlp.shared_expert")
        return replace(experts, shared=shared, shared_gate="mlp.shared_expert_gate")
