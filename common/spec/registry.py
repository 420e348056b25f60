"""Which family reads which `model_type`."""

from typing import Any

from splitserve.common.base.errors import StartupError
from splitserve.common.checkpoint.config import parse_config
from splitserve.common.checkpoint.weight_formats import QUANTISATION_KEYS
from splitserve.common.spec.families.base import ModelConfig
from splitserve.common.spec.families.deepseek_v2 import DeepseekV2Config
from splitserve.common.spec.families.deepseek_v3 import DeepseekV3Config
from splitserve.common.spec.families.deepseek_v4 import DeepseekV4Config
from splitserve.common.spec.families.deepseek_v32 import DeepseekV32Config
from splitserve.common.spec.families.gemma2 import Gemma2Config
from splitserve.common.spec.families.gemma3 import Gemma3Config
from splitserve.common.spec.families.gemma4 import Gemma4Config
from splitserve.common.spec.families.glm4_moe import Glm4MoeConfig
from splitserve.common.spec.families.glm_moe_dsa import GlmMoeDsaConfig
from splitserve.common.spec.families.gpt_oss import GptOssConfig
from splitserve.common.spec.families.granitemoehybrid import GraniteMoeHybridConfig
from splitserve.common.spec.families.kimi_linear import KimiLinearConfig
from splitserve.common.spec.families.lfm2 import Lfm2Config
from splitserve.common.spec.families.llama import LlamaConfig
from splitserve.common.spec.families.llama4 import Llama4Config
from splitserve.common.spec.families.mamba2 import Mamba2Config
from splitserve.common.spec.families.mimo_v2_flash import MiMoV2FlashConfig
from splitserve.common.spec.families.minimax_m2 import MiniMaxM2Config
from splitserve.common.spec.families.ministral3 import Ministral3Config
from splitserve.common.spec.families.mistral import MistralConfig
from splitserve.common.spec.families.mixtral import MixtralConfig
from splitserve.common.spec.families.nemotron_h import NemotronHConfig
from splitserve.common.spec.families.phi3 import Phi3Config
from splitserve.common.spec.families.qwen2 import Qwen2Config
from splitserve.common.spec.families.qwen3 import Qwen3Config
from splitserve.common.spec.families.qwen3_5 import Qwen35Config
from splitserve.common.spec.families.qwen3_5_moe import Qwen35MoeConfig
from splitserve.common.spec.families.qwen3_moe import Qwen3MoeConfig
from splitserve.common.spec.families.qwen3_next import Qwen3NextConfig
from splitserve.common.spec.families.qwen3_vl import Qwen3VlMoeTextConfig, Qwen3VlTextConfig
from splitserve.common.spec.families.smollm3 import SmolLM3Config
from splitserve.common.spec.model import ModelSpec

FAMILIES: dict[str, type[ModelConfig]] = {
    "llama": LlamaConfig,
    "mistral": MistralConfig,
    "qwen2": Qwen2Config,
    "qwen3": Qwen3Config,
    "deepseek_v2": DeepseekV2Config,
    "deepseek_v3": DeepseekV3Config,
    "deepseek_v32": DeepseekV32Config,
    "deepseek_v4": DeepseekV4Config,
    "glm4_moe": Glm4MoeConfig,
    "glm_moe_dsa": GlmMoeDsaConfig,
    "gpt_oss": GptOssConfig,
    "kimi_k2": DeepseekV3Config,
    "kimi_linear": KimiLinearConfig,
    "mimo_v2_flash": MiMoV2FlashConfig,
    "minimax_m2": MiniMaxM2Config,
    "ministral3": Ministral3Config,
    "qwen3_vl_text": Qwen3VlTextConfig,
    "qwen3_vl_moe_text": Qwen3VlMoeTextConfig,
    "gemma2": Gemma2Config,
    "gemma3_text": Gemma3Config,
    "gemma4_text": Gemma4Config,
    "llama4_text": Llama4Config,
    "phi3": Phi3Config,
    "smollm3": SmolLM3Config,
    "granitemoehybrid": GraniteMoeHybridConfig,
    "mamba2": Mamba2Config,
    "mixtral": MixtralConfig,
    "nemotron_h": NemotronHConfig,
    "qwen3_moe": Qwen3MoeConfig,
    "qwen3_next": Qwen3NextConfig,
    "qwen3_5_text": Qwen35Config,
    "qwen3_5_moe_text": Qwen35MoeConfig,
    "lfm2": Lfm2Config,
}

# Checkpoints whose text model runs as it would alone, and its family if their `text_config` names
# none. In others, a tower may change how text is computed. `towers` has those that we also run.
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "idefics3": "llama",
    "kimi_k25": "deepseek_v3",
    "llama4": "llama4_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "smolvlm": "llama",
}
# Keys that give away a model of another kind.
_KINDS = [
    ("vision_config", "a vision-language"),
    ("audio_config", "an audio-language"),
    ("text_config", "a multimodal"),
    ("is_encoder_decoder", "an encoder-decoder"),
]
# These describe the whole checkpoint, so they count above those of its `text_config`.
_STORAGE_KEYS = "dtype", "torch_dtype", *QUANTISATION_KEYS
_TIED = "tie_word_embeddings"


def read_spec(config: dict[str, Any]) -> ModelSpec:
    architectures, where, head = config.get("architectures"), "config.json", "ForCausalLM"
    if str(config.get("model_type")) in MULTIMODAL:
        config, where = _text_config(config), "the text_config in config.json"
        head = "ForConditionalGeneration"
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        kind = next((f"is {kind} model, which " for key, kind in _KINDS if config.get(key)), "")
        known = sorted({*(family.removesuffix("_text") for family in FAMILIES), *MULTIMODAL})
        raise StartupError(
            f"the architecture {model_type!r} (model_type in {where}) {kind}is not supported. "
            f"Use one of: {', '.join(known)}."
        )
    if architectures and not any(name in str(architectures) for name in (head, "ForCausalLM")):
        raise StartupError(
            f"the architecture {architectures} does not generate text. Use a ...{head} checkpoint."
        )
    return parse_config(FAMILIES[model_type], config, where).spec()


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    """As the text model would have it, if it were saved alone."""
    text = config.get("text_config")
    if not isinstance(text, dict):
        raise StartupError("config.json lacks text_config. Use the one that the weights came with.")
    outer = {key: config[key] for key in _STORAGE_KEYS if config.get(key)}
    # `transformers` 4 reads the inner key and 5 the outer. A head that was saved is read anyway.
    if _TIED in config:
        outer[_TIED] = config[_TIED] or text.get(_TIED, False)
    return {"model_type": MULTIMODAL[config["model_type"]]} | text | outer
