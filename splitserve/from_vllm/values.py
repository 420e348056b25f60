"""Reads values as vLLM spells them. Each function raises a ValueError that says what it takes."""

import json
import re
from collections.abc import Mapping
from typing import Any

_QUANTITY = re.compile(r"(\d+(?:\.\d+)?)([kmgt]?)|(\d+)([KMGT])")
_MODEL_FREE_METHODS = {"ngram": "ngram", "ngram_gpu": "ngram", "mtp": "mtp"}
_METHODS_WITH_A_MODEL = {"draft_model": "draft", "eagle3": "eagle3"}
# They tune how vLLM drafts, which cannot change a reply.
_DRAFT_TUNING = {
    "prompt_lookup_min", "prompt_lookup_max", "draft_tensor_parallel_size", "enforce_eager",
    "disable_padded_drafter_batch", "attention_backend", "moe_backend", "max_model_len",
}  # fmt: skip


def read_quantity(value: Any) -> int:
    """32k is 32,000, and 32K is 32,768."""
    if not (match := _QUANTITY.fullmatch(str(value).strip())):
        raise ValueError("it must be a number such as 4096, 32k (32,000) or 32K (32,768)")
    number, suffix, base = (match[1], match[2], 1000) if match[1] else (match[3], match[4], 1024)
    unit: int = base ** " kmgt".index(suffix.lower() or " ")
    return round(float(number) * unit)


def read_context(value: Any) -> int | None:
    """A worker always starts with whatever its cache holds, as vLLM does for `auto`."""
    return None if str(value).lower() in ("auto", "-1") else read_quantity(value)


def read_one(value: Any) -> Any:
    """Where vLLM takes several."""
    if not isinstance(value, list | tuple):
        return value
    if len(value) != 1:
        raise ValueError("it takes one value, and MODEL goes before it")
    return value[0]


def read_object(value: Any) -> dict[str, Any]:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, Mapping):
        raise ValueError("it must be a JSON object")
    return dict(parsed)


def read_speculative_config(value: Any) -> dict[str, Any]:
    config = {key: item for key, item in read_object(value).items() if item is not None}
    model, tokens = config.pop("model", ""), config.pop("num_speculative_tokens", None)
    method = str(config.pop("method", None) or _method_implied_by(str(model)))
    if unknown := config.keys() - _DRAFT_TUNING:
        raise ValueError(f"{min(unknown)} is not supported")
    method = "mtp" if method.endswith("_mtp") else method
    if method in _MODEL_FREE_METHODS:
        proposer = _MODEL_FREE_METHODS[method]
    elif method not in _METHODS_WITH_A_MODEL:
        raise ValueError("its method must be ngram, mtp, draft_model or eagle3")
    elif not model:
        raise ValueError(f"the method {method} needs a model")
    else:
        proposer = f"{_METHODS_WITH_A_MODEL[method]}:{model}"
    return {"speculate": proposer, "speculate_tokens": tokens}


def _method_implied_by(model: str) -> str:
    if model in ("", "ngram"):
        return model
    return "eagle3" if "eagle3" in model.lower() else "draft_model"


def read_adapters(modules: Any) -> list[str]:
    """Each is NAME=PATH, or an object with a name and a path."""

    def pair(module: Any) -> str:
        if isinstance(module, str) and not module.lstrip().startswith("{"):
            return module
        named = read_object(module)
        return f"{named.get('name', '')}={named.get('path', '')}"

    return list(map(pair, [modules] if isinstance(modules, str) else modules))
