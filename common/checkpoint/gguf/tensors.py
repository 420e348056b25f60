"""Checks the tensors of GGUF files against their architecture, and gives them our names."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Span
from splitserve.common.checkpoint.gguf.architecture import ROPE_FACTORS, ExpectedTensor
from splitserve.common.checkpoint.gguf.header import TensorInfo
from splitserve.common.checkpoint.gguf.listing import GgufEntry
from splitserve.common.checkpoint.weight_formats.gguf import BLOCK_TYPES

_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def list_entries(
    files: list[list[TensorInfo]], expected: Iterable[ExpectedTensor], where: str
) -> list[dict[str, GgufEntry]]:
    """For each file, in the order in which they are stored."""
    names = Counter(tensor.name for tensors in files for tensor in tensors)
    wanted = {}
    for one in expected:
        if names[one.name] != 1:
            problem = "has two of" if names[one.name] else "lacks"
            raise _inconsistent(where, f"{problem} {one.name}")
        wanted[one.name] = one
    listed: list[dict[str, GgufEntry]] = []
    for tensors in files:
        entries, end = {}, 0
        for tensor in sorted(tensors, key=lambda tensor: tensor.start):
            if tensor.name not in wanted:
                raise StartupError(
                    f"{where} holds {tensor.name:.80}, which its architecture has no use for here. "
                    "Use a checkpoint that docs/models.md covers."
                )
            if tensor.start < end:
                raise _inconsistent(where, f"has {tensor.name} inside another tensor")
            entry = _entry(tensor, wanted[tensor.name], where)
            entries[wanted[tensor.name].our_name], end = entry, entry.bytes.stop
        listed.append(entries)
    return listed


def storage_config(entries: list[GgufEntry]) -> dict[str, Any]:
    """The keys of config.json that say how they are stored."""
    floats = Counter[str]()
    for entry in entries:
        # Norms, biases and routers are in F32 whatever the rest is in.
        if entry.dtype in _FLOATS and len(entry.shape) > 1 and "ffn_gate_inp" not in entry.name:
            floats[_FLOATS[entry.dtype]] += len(entry.bytes)
    config: dict[str, Any] = {"dtype": max(floats, key=floats.__getitem__, default="bfloat16")}
    if types := sorted({entry.dtype for entry in entries} - _FLOATS.keys()):
        config["quantization_config"] = {"quant_method": "gguf", "types": types}
    return config


def _entry(tensor: TensorInfo, expected: ExpectedTensor, where: str) -> GgufEntry:
    name, shape = tensor.name, tensor.shape
    types = [*_FLOATS, *BLOCK_TYPES] if len(expected.shape) > 1 else list(_FLOATS)
    if tensor.type not in (["F32"] if name == ROPE_FACTORS else types):
        raise StartupError(
            f"{where} stores {name} as {tensor.type}, which is not supported. Use a file with only "
            f"{', '.join(types)}, such as the model's Q4_K_M."
        )
    if shape != expected.shape:
        problem = f"has {name} of shape {shape!s:.80}, and its metadata implies {expected.shape}"
        raise _inconsistent(where, problem)
    values, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[tensor.type]]
    if shape[-1] % values:
        problem = f"has {name} in rows of {shape[-1]}, which are not whole {tensor.type} blocks"
        raise _inconsistent(where, problem)
    span = Span(tensor.start, tensor.start + math.prod(shape) // values * block_bytes)
    if tensor.type in BLOCK_TYPES:
        shape = [*shape[:-1], shape[-1] // values, block_bytes]
    return GgufEntry(tensor.type, shape, span, name, expected.interleaved_heads)


def _inconsistent(where: str, problem: str) -> StartupError:
    return StartupError(f"{where} {problem}. Replace it.")
