"""Some tools describe their quantisation in a file of their own, beside config.json."""

from collections.abc import Callable
from typing import Any

from splitserve.common.base.errors import StartupError

# The `quant_method` that each stands for.
QUANTISATION_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
DESCRIBED_IN = "described_in"  # a key of our own, so that a refusal can name the file
_MUST_AGREE = "quant_algo", "bits", "group_size", "sym", "checkpoint_format"


def with_quantisation_files(
    config: dict[str, Any], read_json: Callable[[str], dict[str, Any]]
) -> dict[str, Any]:
    """The config, with what such a file adds to its `quantization_config`."""
    for file, method in QUANTISATION_FILES.items():
        values = read_json(file)
        added, own = values.get("quantization", values), config.get("quantization_config") or {}
        if not isinstance(added, dict):
            raise StartupError(f"the quantization in {file} is not a JSON object. Repair the file.")
        added = {key: value for key, value in added.items() if value is not None}
        if method == "modelopt" and added.keys().isdisjoint({"quant_algo", "kv_cache_quant_algo"}):
            continue  # it also writes the file beside weights that it has only trained
        if not added or not isinstance(own, dict):
            continue
        own = {key: value for key, value in own.items() if value is not None}
        for key in _MUST_AGREE:
            if key in own and key in added and own[key] != added[key]:
                raise StartupError(
                    f"{key} is {own[key]!r:.80} in config.json and {added[key]!r:.80} in {file}. "
                    "Use the files that the weights came with."
                )
        where = {DESCRIBED_IN: f"config.json and {file}" if own else file}
        config = config | {"quantization_config": {"quant_method": method} | added | own | where}
    return config
