"""Qwen3-Next: the mixers that Qwen3.5 went on to use, and experts beside a gated shared one."""

from pydantic import NonNegativeInt, PositiveInt

from splitserve.common.spec.families.parts import checked_router
from splitserve.common.spec.families.qwen3_5 import Qwen35Config
from splitserve.common.spec.model import MlpSpec, MoeSpec, RouterSpec


class Qwen3NextConfig(Qwen35Config):
    interleaved_projections = True

    num_key_value_heads: PositiveInt | None = 2
    num_experts: NonNegativeInt = 512
    num_experts_per_tok: PositiveInt = 10
    norm_topk_prob: bool = True
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def mlp(self, index: int) -> MlpSpec | MoeSpec:
        listed = index in (self.mlp_only_layers or ())
        if listed or not self.num_experts or (index + 1) % self.decoder_sparse_step:
            return super().mlp(index)
        router = RouterSpec(
            self.num_experts, self.num_experts_per_tok, normalize=self.norm_topk_prob
        )
        return MoeSpec(
            router=checked_router(router),
            expert=MlpSpec(self.moe_intermediate_size, module="mlp.experts"),
            shared=MlpSpec(self.shared_expert_intermediate_size, module="mlp.shared_expert"),
            shared_gate="mlp.shared_expert_gate",
        )
