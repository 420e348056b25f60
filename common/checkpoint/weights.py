"""Reads tensors from a checkpoint's safetensors files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from splitserve.common.errors import StartupError
from splitserve.common.spans import Cut

_FLOAT_DTYPES = {"F32", "BF16", "F16"}
_DERIVED_BUFFER = "rotary_emb.inv_freq"  # older checkpoints saved it


class Weights:
    def __init__(self, files: list[Path], on_read: Callable[[int], None]) -> None:
        self._on_read = on_read
        self._files: dict[str, Any] = {}
        self._read: set[str] = set()
        for path in files:
            handle: Any = safe_open(path, framework="pt")
            self._files |= dict.fromkeys(handle.keys(), handle)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, *axes: int | Cut) -> Tensor:
        """A part of the tensor, as stored. It may be a view of the file."""
        if name not in self._files:
            raise StartupError(f"the weights lack {name}. Use the config.json they came with.")
        stored = self._files[name].get_slice(name)
        shape = [axis.of if isinstance(axis, Cut) else axis for axis in axes]
        if stored.get_shape() != shape:
            raise StartupError(
                f"{name} has shape {stored.get_shape()}, and the config implies {shape}. "
                "Use the config.json that the weights came with."
            )
        if stored.get_dtype() not in _FLOAT_DTYPES:
            raise StartupError(
                f"{name} is stored as {stored.get_dtype()}. Use an unquantised checkpoint."
            )
        part = [slice(a.span.start, a.span.stop) if isinstance(a, Cut) else slice(a) for a in axes]
        tensor: Tensor = stored[tuple(part)]
        self._read.add(name)
        self._on_read(tensor.nbytes)
        return tensor

    def check_all_read(self, prefix: str, elsewhere: tuple[str, ...]) -> None:
        """A layer or a bias that the config leaves out would give fluent, wrong text."""
        for name in sorted(self._files.keys() - self._read):
            expected = name.startswith(elsewhere) or name.endswith(_DERIVED_BUFFER)
            if name.startswith(prefix) and not expected:
                raise StartupError(
                    f"the weights hold {name}, which the config has no use for. "
                    "Use the config.json that they came with."
                )
