"""Reads tensors from a checkpoint's safetensors files."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from splitserve.common.errors import StartupError

_FLOAT_DTYPES = {"F32", "BF16", "F16"}
_SAMPLED_VALUES = 1024
_DERIVED_BUFFER = "rotary_emb.inv_freq"  # older checkpoints saved it


class Weights:
    def __init__(self, files: list[Path], on_read: Callable[[int], None]) -> None:
        self._on_read = on_read
        self._files: dict[str, Any] = {}
        self._samples: dict[str, bytes] = {}
        for path in files:
            handle: Any = safe_open(path, framework="pt")
            self._files |= dict.fromkeys(handle.keys(), handle)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, *shape: int) -> Tensor:
        """The tensor as stored. It may be a view of the file."""
        if name not in self._files:
            raise StartupError(f"the weights lack {name}. Use the config.json they came with.")
        stored = self._files[name].get_slice(name)
        if tuple(stored.get_shape()) != shape:
            raise StartupError(
                f"{name} has shape {stored.get_shape()}, and the config implies {list(shape)}. "
                "Use the config.json that the weights came with."
            )
        if stored.get_dtype() not in _FLOAT_DTYPES:
            raise StartupError(
                f"{name} is stored as {stored.get_dtype()}. Use an unquantised checkpoint."
            )
        tensor: Tensor = self._files[name].get_tensor(name)
        if name not in self._samples:
            sample = tensor.flatten()[:: tensor.numel() // _SAMPLED_VALUES | 1]
            self._samples[name] = sample.to(torch.float32).contiguous().numpy().tobytes()
            self._on_read(tensor.nbytes)
        return tensor

    def check_all_read(self, prefix: str) -> None:
        """A layer or a bias that the config leaves out would give fluent, wrong text."""
        for name in sorted(self._files.keys() - self._samples.keys()):
            if name.startswith(prefix) and not name.endswith(_DERIVED_BUFFER):
                raise StartupError(
                    f"the weights hold {name}, which the config has no use for. "
                    "Use the config.json that they came with."
                )

    def digest(self) -> bytes:
        """Of values spread over every tensor read, which tells fine-tunes of one model apart."""
        digest = hashlib.sha256()
        for name, sample in sorted(self._samples.items()):
            digest.update(name.encode() + sample)
        return digest.digest()
