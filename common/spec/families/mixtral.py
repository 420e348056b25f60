"""Mixtral: Mistral with a mixture of experts in every layer."""

from dataclasses import replace

from pydantic import PositiveInt

from splitserve.common.spec.families.base import Multiplier, spelled
from splitserve.common.spec.families.mistral import MistralConfig
from splitserve.common.spec.families.parts import checked_router
from splitserve.common.spec.model import LayerSpec, MlpSpec, ModelNames, MoeSpec, RouterSpec


class MixtralConfig(MistralConfig):
    names = ModelNames(aliases=((r"\.mlp\.", ".block_sparse_moe."),))
    default_theta = 1e6

    rms_norm_eps: Multiplier = 1e-5
    sliding_window: PositiveInt | None = None
    num_local_experts: PositiveInt = spelled(8, "num_local_experts", "num_experts")
    num_experts_per_tok: PositiveInt = 2

    def router(self) -> RouterSpec:
        experts, top_k = self.num_local_experts, self.num_experts_per_tok
        return checked_router(RouterSpec(experts, top_k, module="block_sparse_moe.gate"))

    def layer(self, index: int) -> LayerSpec:
        expert = MlpSpec(
            self.intermediate_size,
            module="block_sparse_moe.experts",
            inputs=("w1", "w3"),
            output="w2",
        )
        return replace(super().layer(index), mlp=MoeSpec(self.router(), expert))
