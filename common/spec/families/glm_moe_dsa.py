"""GLM-5: DeepSeek-V3.2's layers, some of which reuse an earlier indexer's choice."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from splitserve.common.spec.families.base import Multiplier
from splitserve.common.spec.families.deepseek_v32 import DeepseekV32Config
from splitserve.common.spec.families.parts import listed

_Kinds = list[Literal["full", "shared"]]


class GlmMoeDsaConfig(DeepseekV32Config):
    max_position_embeddings: PositiveInt = 202752
    rms_norm_eps: Multiplier = 1e-5
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    moe_router_dtype: Literal["float32"] = "float32"

    q_lora_rank: PositiveInt = 2048
    qk_nope_head_dim: PositiveInt = 192
    v_head_dim: PositiveInt = 256
    index_n_heads: PositiveInt = 32
    indexer_rope_interleave: bool = True

    # Of these three ways to say which layers have an indexer, the first that is present counts.
    indexer_types: _Kinds | None = None
    index_topk_pattern: Annotated[str, Field(pattern="^[FS]*$")] | _Kinds | None = None
    index_topk_freq: PositiveInt = 1
    index_skip_topk_offset: int = 2
    # It lets a draft's later tokens skip the indexer. Ours choose afresh, which changes no output.
    index_share_for_mtp_iteration: bool = False

    def reuses_choice(self, index: int) -> bool:
        layers = self.num_hidden_layers
        pattern: Sequence[str] | None = self.index_topk_pattern
        kind = listed(pattern, "index_topk_pattern", index, layers)
        kind = listed(self.indexer_types, "indexer_types", index, layers) or kind
        skips = max(index - self.index_skip_topk_offset + 1, 0) % self.index_topk_freq != 0
        reuses = kind in ("shared", "S") if kind else skips and index < layers
        if reuses and not index:
            raise ValueError("indexer_types must give the first layer an indexer of its own")
        return reuses
