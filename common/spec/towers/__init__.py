"""Each family's vision tower and image processor, read from a checkpoint's files."""

from typing import Any

from splitserve.common.base.errors import StartupError
from splitserve.common.checkpoint.config import parse_config
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.spec.towers.base import VisionConfig
from splitserve.common.spec.towers.gemma3 import Gemma3Vision
from splitserve.common.spec.towers.gemma4 import Gemma4Vision
from splitserve.common.spec.towers.idefics3 import Idefics3Vision
from splitserve.common.spec.towers.qwen3_vl import Qwen3VlVision, Qwen35Vision
from splitserve.common.spec.vision import VisionSpec

TOWERS: dict[str, type[VisionConfig]] = {
    "gemma3": Gemma3Vision,
    "gemma4": Gemma4Vision,
    "idefics3": Idefics3Vision,
    "smolvlm": Idefics3Vision,
    "qwen3_5": Qwen35Vision,
    "qwen3_5_moe": Qwen35Vision,
    "qwen3_vl": Qwen3VlVision,
    "qwen3_vl_moe": Qwen3VlVision,
}


def read_vision(checkpoint: Checkpoint, language_model_only: bool = False) -> VisionSpec | None:
    """None unless it has a tower of those families, and says how to prepare images for it."""
    config: dict[str, Any] = checkpoint.read_json("config.json")
    schema = TOWERS.get(str(config.get("model_type")))
    if language_model_only or not (schema and config.get("vision_config")):
        return None
    if not (processor := checkpoint.image_processor()):
        return None
    try:
        given = config | {"preprocessor_config": processor}
        return parse_config(schema, given, "config.json with preprocessor_config.json").spec()
    except StartupError as error:
        raise StartupError(f"{error} Or serve only its text, with --language-model-only.") from None


def require_vision(checkpoint: Checkpoint, language_model_only: bool) -> VisionSpec:
    if (vision := read_vision(checkpoint, language_model_only)) is None:
        raise StartupError("this model takes no images, so it has no use for an encoder. Drop it.")
    return vision
