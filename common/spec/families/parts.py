"""Config keys and checks for the parts that only some families have: Mamba and experts."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, PositiveInt

from splitserve.common.spec.families.base import Multiplier
from splitserve.common.spec.model import MambaSpec, ModelNames, RouterSpec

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
