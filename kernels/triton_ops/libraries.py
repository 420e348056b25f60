"""Other packages' prefill attention, behind one signature. All take packed keys, not pages."""

import importlib
import importlib.metadata
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

# By distribution. The second and the fourth generation share a top-level package.
_FLASH_MODULES = {
    "flash-attn-4": "flash_attn.cute",
    "flash_attn_3": "flash_attn_interface",
    "flash-attn": "flash_attn",
}


@dataclass(frozen=True, slots=True)
class Varlen:
    """Causal attention within segments, whose last query is at the position of their last key.

    A segment may have no keys, or neither keys nor queries.
    """

    queries: Tensor  # [rows, heads, width]
    keys: Tensor  # [tokens, kv_heads, width]
    values: Tensor  # [tokens, kv_heads, value_width]
    query_starts: Tensor  # [segments + 1] int32
    key_starts: Tensor
    scale: float
    window: int | None  # counts a query's own position


@dataclass(frozen=True, slots=True)
class AttentionLibrary:
    name: str
    attend: Callable[[Varlen], Tensor]  # gives [rows, heads, value_width]


def installed_libraries() -> list[AttentionLibrary]:
    """Nothing is imported until it is called, so a broken package fails only its own trial."""
    return [AttentionLibrary("torch.nn.attention.varlen", torch_varlen)] + [
        AttentionLibrary(f"{name} {found.version}", partial(flash_varlen, module))
        for name, module in _FLASH_MODULES.items()
        if (found := next(iter(importlib.metadata.distributions(name=name)), None))
    ]


def torch_varlen(call: Varlen) -> Tensor:
    attend: Any = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    # Torch 2.11 has neither keyword, and groups heads unasked. Given the keys' counts, later
    # releases may use cuDNN.
    later = {"enable_gqa": True, "seqused_k": call.key_starts.diff()}
    known = inspect.signature(attend).parameters
    out: Tensor = attend(
        call.queries,
        call.keys,
        call.values,
        call.query_starts,
        call.key_starts,
        len(call.queries),
        len(call.keys),
        scale=call.scale,
        window_size=(call.window - 1 if call.window else -1, 0),
        **{name: value for name, value in later.items() if name in known},
    )
    return out


def flash_varlen(module: str, call: Varlen) -> Tensor:
    out: Tensor | tuple[Tensor, ...] = importlib.import_module(module).flash_attn_varlen_func(
        call.queries,
        call.keys,
        call.values,
        cu_seqlens_q=call.query_starts,
        cu_seqlens_k=call.key_starts,
        max_seqlen_q=len(call.queries),
        max_seqlen_k=len(call.keys),
        softmax_scale=call.scale,
        causal=True,
        **({"window_size": (call.window - 1, 0)} if call.window else {}),
    )
    return out[0] if isinstance(out, tuple) else out
