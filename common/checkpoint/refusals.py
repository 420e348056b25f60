"""Says what a checkpoint is, when its files are in a form that cannot be loaded."""

import fnmatch
from collections.abc import Collection
from typing import Any

from splitserve.common.base.errors import StartupError

ADAPTER_CONFIG = "adapter_config.json"
GGUF = {"*.gguf": "GGUF weights"}
_OTHER_FORMATS = GGUF | {
    "pytorch_model*.bin": "pickled PyTorch weights, which could run code as they load",
    "*.pth": "pickled PyTorch weights, which could run code as they load",
    "consolidated*.safetensors": "weights in Mistral's own format",
    "model_index.json": "a diffusion pipeline",
    "*.onnx": "ONNX weights",
    "openvino_model.xml": "OpenVINO weights",
    "*.nemo": "a NeMo archive",
}


def refuse_other_formats(
    model: str, files: Collection[str], formats: dict[str, str] = _OTHER_FORMATS
) -> None:
    if fnmatch.filter(files, "model*.safetensors"):
        return  # the others are only further copies
    for pattern, what in formats.items():
        if any(fnmatch.fnmatchcase(file.lower(), pattern) for file in files):
            if pattern in GGUF:
                raise StartupError(
                    f"{model} names no GGUF file that can be read. Give the path of a model's file "
                    "on this machine, or one on the hub as REPO:Q4_K_M."
                )
            raise StartupError(
                f"{model} holds {what}. Use a language model's Hugging Face checkpoint: a folder "
                "with config.json and safetensors weights."
            )


def refuse_adapter(model: str, adapter_config: dict[str, Any]) -> None:
    base = adapter_config.get("base_model_name_or_path")
    raise StartupError(
        f"{model} holds an adapter{f' for {base!r:.200}' if base else ''} ({ADAPTER_CONFIG}). "
        "Serve its base model, and give the adapter as --lora NAME=PATH."
    )


def unsupported_quantisation(key: str, details: dict[str, Any], where: str) -> StartupError:
    """`details` are what the config has under `key`."""
    method = details.get("quant_method")
    if not method and key == "quantization" and "bits" in details:
        method = "MLX"
    elif not method and (details.get("load_in_4bit") or details.get("load_in_8bit")):
        method = "bitsandbytes"
    name = " ".join(str(method or "an unknown method").split())
    return StartupError(
        f"the checkpoint is quantised with {name:.80} ({where}), which is not supported. Use the "
        "model's unquantised checkpoint, or one in a format that docs/models.md lists."
    )
