"""DeepSeek-V3.2: V3, with an indexer that picks the tokens that latent attention reads."""

from dataclasses import replace
from typing import Literal

from pydantic import PositiveInt

from splitserve.common.spec.families.base import spelled
from splitserve.common.spec.families.deepseek_v3 import DeepseekV3Config
from splitserve.common.spec.families.parts import ListedMlpsConfig
from splitserve.common.spec.model import IndexerSpec, LayerSpec


class DeepseekV32Config(DeepseekV3Config, ListedMlpsConfig):
    max_position_embeddings: PositiveInt = 163840
    n_routed_experts: PositiveInt = spelled(256, "num_experts", "n_routed_experts")
    mlp_bias: Literal[False] = False
    layer_types: list[Literal["indexed_attention", "deepseek_sparse_attention"]] | None = None

    q_lora_rank: PositiveInt = 1536
    index_topk: PositiveInt = 2048
    index_head_dim: PositiveInt = 128
    index_n_heads: PositiveInt = 64
    indexer_rope_interleave: bool = False

    def reuses_choice(self, index: int) -> bool:
        return False

    def layer(self, index: int) -> LayerSpec:
        if self.index_head_dim < self.qk_rope_head_dim:
            raise ValueError("index_head_dim must be at least qk_rope_head_dim")
        indexer = IndexerSpec(
            heads=self.index_n_heads,
            head_dim=self.index_head_dim,
            top_k=self.index_topk,
            interleaved=self.indexer_rope_interleave,
            reused=self.reuses_choice(index),
        )
        attention = replace(self.latent_attention(), indexer=indexer)
        return LayerSpec(attention, self.mlp(index, self.router("mlp.gate")))
