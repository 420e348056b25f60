"""EAGLE-3 heads, in the layout of the original release and in that of `speculators`."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from splitserve.common.base.errors import StartupError
from splitserve.common.checkpoint.config import parse_config
from splitserve.common.spec.families.llama import LlamaConfig
from splitserve.common.spec.families.qwen3 import Qwen3Config
from splitserve.common.spec.model import DraftSpec, ModelNames, ModelSpec, without_first_position

_NAMES = ModelNames(
    embedding="embed_tokens",
    layers="layers",
    final_norm="norm",
    aliases=((r"^model\.", ""), (r"^midlayer\.", "layers.0.")),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class EagleSpec(DraftSpec):
    norms_inputs: Literal["together", "apart"] | None
    norms_residual: bool
    norms_output: bool


class _HeadConfig(BaseModel):
    speculators_model_type: Literal["eagle3"] = "eagle3"
    model_type: Literal["llama", "qwen3"]
    draft_vocab_size: PositiveInt
    target_hidden_size: PositiveInt | None = None
    eagle_aux_hidden_state_layer_ids: list[NonNegativeInt] | None = Field(None, min_length=1)
    use_aux_hidden_state: Literal[True] = True
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


def read_eagle_spec(config: dict[str, Any], target: ModelSpec) -> EagleSpec:
    layers = _section(config, "transformer_layer_config") or config
    options = config | _section(config, "eagle_config") | {"model_type": layers.get("model_type")}
    head = parse_config(_HeadConfig, options, "config.json")
    family = Qwen3Config if head.model_type == "qwen3" else LlamaConfig
    model = parse_config(family, layers, "config.json").spec()
    if head.target_hidden_size not in (None, model.hidden_size):
        raise StartupError(
            f"its hidden size is {model.hidden_size}, and its target_hidden_size "
            f"{head.target_hidden_size}. Use a head in which they are equal."
        )
    depth = len(target.layers)
    read = head.eagle_aux_hidden_state_layer_ids or [2, depth // 2, depth - 3]
    if not 0 <= min(read) <= max(read) <= depth:
        raise StartupError(
            f"it reads layers {read}, and the target has {depth}. Use one made for this model."
        )
    return EagleSpec(
        model=replace(model, layers=without_first_position(model.layers), names=_NAMES),
        hidden_state_layers=tuple(read),
        vocab_size=head.draft_vocab_size,
        norms_inputs="together" if head.norm_before_fc else "apart" if head.fc_norm else None,
        norms_residual=head.norm_before_residual,
        norms_output=head.norm_output,
    )


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(section := config.get(key) or {}, dict):
        raise StartupError(f"config.json's {key} is not an object. Repair the file.")
    return section
