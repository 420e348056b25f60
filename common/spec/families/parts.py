"""Config keys and checks for the parts that only some families have."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, NonNegativeInt, PositiveInt

from splitserve.common.spec.families.base import DecoderConfig, Multiplier
from splitserve.common.spec.model import (
    LatentAttentionSpec,
    MambaSpec,
    MlpSpec,
    ModelNames,
    MoeSpec,
    RouterSpec,
)
from splitserve.common.spec.rope import read_rope

T = TypeVar("T")

_LATENT_NORM_EPS = 1e-6  # whatever rms_norm_eps is

BACKBONE = ModelNames(
    embedding="backbone.embeddings",
    layers="backbone.layers",
    final_norm="backbone.norm_f",
    aliases=((r"^model\.", "backbone."), (r"^backbone\.embedding\.", "backbone.embeddings.")),
)


def _untagged(value: Any) -> Any:
    """JSON has no infinity. `transformers` 4 writes a bare Infinity, and 5 tags it."""
    return value.get("__float__", value) if isinstance(value, dict) else value


def _ascending(limits: tuple[float, float]) -> tuple[float, float]:
    if not 0 <= limits[0] <= limits[1]:
        raise ValueError("it must be a lower and an upper limit, neither below 0")
    return limits


_Limit = Annotated[float, BeforeValidator(_untagged)]
StepLimits = Annotated[tuple[_Limit, _Limit], AfterValidator(_ascending)]
Taps = Annotated[int, Field(ge=2)]


def checked_mamba(spec: MambaSpec, heads_key: str, groups_key: str) -> MambaSpec:
    if spec.heads % spec.groups:
        raise ValueError(f"{groups_key} must divide {heads_key}")
    return spec


def checked_router(spec: RouterSpec) -> RouterSpec:
    if spec.experts % spec.groups:
        raise ValueError("n_group must divide n_routed_experts")
    if spec.top_groups > spec.groups:
        raise ValueError("topk_group must not exceed n_group")
    if spec.top_k > (candidates := spec.experts // spec.groups * spec.top_groups) or not spec.top_k:
        raise ValueError(f"num_experts_per_tok must be from 1 to {candidates}")
    return spec


def listed(values: Sequence[T] | None, key: str, index: int, layers: int) -> T | None:
    """A layer's entry, if there is a list. A multi-token-prediction layer has none."""
    if values is not None and len(values) != layers:
        raise ValueError(f"{key} must have num_hidden_layers entries")
    return values[index] if values and index < layers else None


def with_sliding_rope(config: dict[str, Any], ropes: Any, **defaults: Any) -> dict[str, Any]:
    """Moves the windowed layers' RoPE from `ropes` to a key of its own, `sliding_attention`."""
    kinds = "full_attention", "sliding_attention"
    if not isinstance(ropes, dict) or not ropes.keys() <= set(kinds):
        raise ValueError(f"rope_parameters may hold only {' and '.join(kinds)}")
    full, sliding = (ropes.get(kind) or {} for kind in kinds)
    if isinstance(full, dict) and isinstance(scaling := config.get("rope_scaling"), dict):
        config = config | {"rope_scaling": full | scaling}
    if isinstance(sliding, dict):
        sliding = read_rope(sliding, defaults, config.get("max_position_embeddings"))
    return config | {"rope_parameters": full, "sliding_attention": sliding}


class SigmoidRouterConfig(BaseModel):
    """DeepSeek-V3's routing, which other families adopted along with its keys."""

    n_routed_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    routed_scaling_factor: Multiplier
    n_group: PositiveInt
    topk_group: PositiveInt
    norm_topk_prob: bool = True

    def router(self, module: str) -> RouterSpec:
        spec = RouterSpec(
            experts=self.n_routed_experts,
            top_k=self.num_experts_per_tok,
            scoring="sigmoid",
            normalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            groups=self.n_group,
            top_groups=self.topk_group,
            module=module,
            score_bias=f"{module}.e_score_correction_bias",
        )
        return checked_router(spec)


class NoRopeConfig(BaseModel):
    """Some layers rotate nothing. Despite its name, `no_rope_layers` has a 1 for those that do."""

    no_rope_layers: list[bool] | None = None
    no_rope_layer_interval: PositiveInt = 4

    def rotates(self, index: int) -> bool:
        if not self.no_rope_layers:
            return (index + 1) % self.no_rope_layer_interval != 0
        if index >= len(self.no_rope_layers):
            raise ValueError("no_rope_layers must have num_hidden_layers entries")
        return self.no_rope_layers[index]


class SharedExpertsConfig(BaseModel):
    """DeepSeek's MLPs: a few dense layers, and then routed experts beside shared ones."""

    intermediate_size: PositiveInt
    first_k_dense_replace: NonNegativeInt
    moe_intermediate_size: PositiveInt
    n_shared_experts: NonNegativeInt = 1
    moe_layer_freq: Literal[1] = 1

    def is_dense(self, index: int) -> bool:
        return index < self.first_k_dense_replace

    def mlp(self, index: int, router: RouterSpec, bias: bool = False) -> MlpSpec | MoeSpec:
        if self.is_dense(index):
            return MlpSpec(self.intermediate_size, bias)
        expert = MlpSpec(self.moe_intermediate_size, module="mlp.experts")
        shared = MlpSpec(expert.width * self.n_shared_experts, bias, module="mlp.shared_experts")
        return MoeSpec(router, expert, shared if shared.width else None)


class ListedMlpsConfig(SharedExpertsConfig):
    """A list may say which layers are dense."""

    num_hidden_layers: PositiveInt
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    def is_dense(self, index: int) -> bool:
        kind = listed(self.mlp_layer_types, "mlp_layer_types", index, self.num_hidden_layers)
        return kind == "dense" if kind else super().is_dense(index)


class QwenExpertsConfig(BaseModel):
    """Qwen's softmax routing, in all or some layers."""

    num_experts: NonNegativeInt
    num_experts_per_tok: PositiveInt
    norm_topk_prob: bool
    moe_intermediate_size: PositiveInt
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def experts(self, index: int) -> MoeSpec | None:
        listed = index in (self.mlp_only_layers or ())
        if listed or not self.num_experts or (index + 1) % self.decoder_sparse_step:
            return None
        router = RouterSpec(
            self.num_experts, self.num_experts_per_tok, normalize=self.norm_topk_prob
        )
        expert = MlpSpec(self.moe_intermediate_size, module="mlp.experts")
        return MoeSpec(checked_router(router), expert)


class LatentAttentionConfig(DecoderConfig):
    q_lora_rank: PositiveInt | None = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = Field(64, multiple_of=2)
    v_head_dim: PositiveInt = 128
    rope_interleave: bool = True
    attention_bias: bool = False

    def latent_attention(self) -> LatentAttentionSpec:
        if rope := self.rope():
            rope.check(self.qk_rope_head_dim)
        head_dim = self.qk_nope_head_dim + self.qk_rope_head_dim
        return LatentAttentionSpec(
            query_heads=self.num_attention_heads,
            query_rank=self.q_lora_rank,
            latent_rank=self.kv_lora_rank,
            unrotated_dim=self.qk_nope_head_dim,
            rotated_dim=self.qk_rope_head_dim,
            value_dim=self.v_head_dim,
            rope=rope,
            interleaved=self.rope_interleave,
            scale=head_dim**-0.5 * (rope.whole_head_amplitude() ** 2 if rope else 1),
            norm_eps=_LATENT_NORM_EPS,
            bias=self.attention_bias,
        )
