"""Says what a checkpoint is, when its files are in a form that cannot be loaded."""

import fnmatch
from collections.abc import Collection
from typing import Any

from splitserve.common.base.errors import StartupError

_ADAPTER_CONFIG = "adapter_config.json"
# Tools that leave config.json as it was, and describe their work in a file of their own.
_QUANTISATION_FILES = {
    "hf_quant_config.json": "ModelOpt",
    "quantize_config.json": "GPTQ",
    "quant_config.json": "AWQ",
}
DESCRIBING_FILES = [_ADAPTER_CONFIG, *_QUANTISATION_FILES]

_METHOD_NAMES = {"awq": "AWQ", "gptq": "GPTQ", "modelopt": "ModelOpt", "mxfp4": "MXFP4"}
GGUF = {"*.gguf": "GGUF weights, which are for llama.cpp"}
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
            raise StartupError(
                f"{model} holds {what}. Use a language model's Hugging Face checkpoint: a folder "
                "with config.json and safetensors weights."
            )


def refuse_described(model: str, file: str, values: dict[str, Any]) -> None:
    """`values` are what one of `DESCRIBING_FILES` holds."""
    if file == _ADAPTER_CONFIG:
        base = values.get("base_model_name_or_path")
        raise StartupError(
            f"{model} holds an adapter{f' for {base!r:.200}' if base else ''} ({file}), and "
            "adapters are not supported. Merge it into its base model with peft's "
            "merge_and_unload, and save that to a folder of its own."
        )
    tool, details = _QUANTISATION_FILES[file], values.get("quantization", values)
    if tool == "ModelOpt" and isinstance(details, dict):
        # It also writes this file beside weights that it has trained and not quantised.
        if not (details.get("quant_algo") or details.get("kv_cache_quant_algo")):
            return
        tool += f" {details.get('quant_algo') or 'for a quantised KV cache'}"
    raise _quantised(model, tool, file)


def unsupported_quantisation(key: str, details: dict[str, Any]) -> StartupError:
    """`details` are what config.json has under `key`."""
    method, algorithm = details.get("quant_method"), details.get("quant_algo")
    if algorithm:
        method = f"ModelOpt {algorithm}"
    elif method == "fp8":
        method = "FP8 that has no weight_block_size"
    elif not method and key == "quantization" and "bits" in details:
        method = "MLX"
    elif not method and (details.get("load_in_4bit") or details.get("load_in_8bit")):
        method = "bitsandbytes"
    name = str(method or "an unknown method")
    return _quantised("the checkpoint", _METHOD_NAMES.get(name, name), f"{key} in config.json")


def _quantised(model: str, method: str, where: str) -> StartupError:
    return StartupError(
        f"{model} is quantised with {' '.join(method.split()):.80} ({where}), which is not "
        "supported. Use the model's unquantised checkpoint, or one in block-scaled FP8."
    )
