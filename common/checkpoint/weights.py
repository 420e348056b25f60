"""Reads tensors from a checkpoint's safetensors files."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Cut, Span
from splitserve.common.checkpoint.files import WeightFile
from splitserve.common.checkpoint.streamed import StreamedFiles
from splitserve.common.checkpoint.weight_formats import WeightFormat

_DERIVED_BUFFER = "rotary_emb.inv_freq"  # older checkpoints saved it
# `transformers` can save stacked experts as bare parameters, where all else has a ".weight".
# A suffix marks what a weight format keeps beside a matrix, such as its scales.
_BARE_STACK = r"(\.experts\.[a-z_]+_proj)(_\w+)?$", r"\1.weight\2"


class Weights:
    def __init__(self, files: Sequence[WeightFile], on_read: Callable[[int], None]) -> None:
        self._on_read = on_read
        self._stored: dict[str, tuple[Any, str]] = {}  # a tensor's file, and its name there
        self._accounted_for: set[str] = set()  # tensors, and whole modules
        self._format = WeightFormat()
        handles: list[Any] = [safe_open(f, framework="pt") for f in files if isinstance(f, Path)]
        if objects := [file for file in files if not isinstance(file, Path)]:
            handles.append(StreamedFiles(objects))
        for handle in handles:
            names = handle.keys()
            self._stored |= {name: (handle, name) for name in names}

    def set_format(self, aliases: Iterable[tuple[str, str]], weight_format: WeightFormat) -> None:
        """Renames tensors by each pattern and its replacement in turn."""
        self._format = weight_format
        for pattern, replacement in (_BARE_STACK, *aliases):
            self._stored = {re.sub(pattern, replacement, n): at for n, at in self._stored.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def read(self, name: str, *axes: int | Cut) -> Tensor:
        """A part of the tensor: as stored, perhaps a view of the file, or dequantised."""
        cuts = [axis if isinstance(axis, Cut) else Cut(Span(0, axis), axis) for axis in axes]
        tensor: Tensor = self._format.read(self._read_stored, name, cuts)
        return tensor

    def read_integers(self, name: str, length: int) -> list[int]:
        values: Tensor = self._find(name, [length])[0][:]
        return values.long().tolist()

    def leave(self, module: str) -> None:
        """Lets its tensors go unread: they are another rank's, or serve no purpose here."""
        self._accounted_for.add(module)

    def check_all_read(self, prefix: str) -> None:
        """A layer or a bias that the config leaves out would give fluent, wrong text."""
        for name in sorted(self._stored):
            if not name.startswith(prefix) or name.endswith(_DERIVED_BUFFER):
                continue
            if self._accounted_for.isdisjoint(
                itertools.accumulate(name.split("."), "{}.{}".format)
            ):
                raise StartupError(
                    f"the weights hold {self._stored[name][1]}, which the config has no use for. "
                    "Use the config.json that they came with."
                )

    def _read_stored(self, name: str, cuts: list[Cut], dtypes: Collection[str]) -> Tensor:
        stored, stored_name = self._find(name, [cut.of for cut in cuts])
        if stored.get_dtype() not in dtypes:
            raise StartupError(
                f"{stored_name} is stored as {stored.get_dtype()}. Use an unquantised checkpoint, "
                "or block-scaled FP8 with its quantization_config."
            )
        tensor: Tensor = stored[tuple(slice(cut.span.start, cut.span.stop) for cut in cuts)]
        self._accounted_for.add(name)
        self._on_read(tensor.nbytes)
        return tensor

    def _find(self, name: str, shape: list[int]) -> tuple[Any, str]:
        if name not in self._stored:
            raise StartupError(f"the weights lack {name}. Use the config.json they came with.")
        file, stored_name = self._stored[name]
        stored = file.get_slice(stored_name)
        if stored.get_shape() != shape:
            raise StartupError(
                f"{stored_name} has shape {stored.get_shape()}, and the config implies {shape}. "
                "Use the config.json that the weights came with."
            )
        return stored, stored_name
