"""Which family reads which `model_type`."""

from typing import Any

from splitserve.common.base.errors import StartupError
from splitserve.common.checkpoint.config import parse_config
from splitserve.common.spec.families.base import ModelConfig
from splitserve.common.spec.families.deepseek_v3 import DeepseekV3Config
from splitserve.common.spec.families.granitemoehybrid import GraniteMoeHybridConfig
from splitserve.common.spec.families.llama import LlamaConfig
from splitserve.common.spec.families.mamba2 import Mamba2Config
from splitserve.common.spec.families.mistral import MistralConfig
from splitserve.common.spec.families.mixtral import MixtralConfig
from splitserve.common.spec.families.nemotron_h import NemotronHConfig
from splitserve.common.spec.families.qwen2 import Qwen2Config
from splitserve.common.spec.families.qwen3 import Qwen3Config
from splitserve.common.spec.families.qwen3_moe import Qwen3MoeConfig
from splitserve.common.spec.model import ModelSpec

FAMILIES: dict[str, type[ModelConfig]] = {
    "llama": LlamaConfig,
    "mistral": MistralConfig,
    "qwen2": Qwen2Config,
    "qwen3": Qwen3Config,
    "deepseek_v3": DeepseekV3Config,
    "granitemoehybrid": GraniteMoeHybridConfig,
    "mamba2": Mamba2Config,
    "mixtral": MixtralConfig,
    "nemotron_h": NemotronHConfig,
    "qwen3_moe": Qwen3MoeConfig,
}

# Keys that give away a model of another kind.
_KINDS = [
    ("vision_config", "a vision-language"),
    ("audio_config", "an audio-language"),
    ("text_config", "a multimodal"),
    ("is_encoder_decoder", "an encoder-decoder"),
]


def read_spec(config: dict[str, Any]) -> ModelSpec:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        kind = next((f"is {kind} model, which " for key, kind in _KINDS if config.get(key)), "")
        raise StartupError(
            f"the architecture {model_type!r} (model_type in config.json) {kind}is not supported. "
            f"Use one of: {', '.join(FAMILIES)}."
        )
    architectures = config.get("architectures")
    if architectures and "ForCausalLM" not in str(architectures):
        raise StartupError(
            f"the architecture {architectures} does not generate text. "
            "Use a ...ForCausalLM checkpoint."
        )
    return parse_config(FAMILIES[model_type], config, "config.json").spec()
