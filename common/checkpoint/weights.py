"""Reads a checkpoint's tensors by the model's names for them, in whichever format."""

import itertools
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Cut, Span, whole
from splitserve.common.checkpoint.files import WeightFile
from splitserve.common.checkpoint.head_blocks import HeadRows, scheme_by_head
from splitserve.common.checkpoint.header import Entry
from splitserve.common.checkpoint.tensor_files import TensorFile, open_files, read_part
from splitserve.common.checkpoint.weight_formats import WeightFormat
from splitserve.common.checkpoint.weight_formats.base import FLOATS
from splitserve.common.checkpoint.weight_formats.schemes import Scheme
from splitserve.kernels.quantised import SMALLEST_GROUP, Quantised

T = TypeVar("T")

_DERIVED_BUFFER = "rotary_emb.inv_freq"  # older checkpoints saved it
# Some quantisers save these for layers that have none, and fill them with zeros.
_OFFSETS = ".bias", ".weight_zero_point"
# Patterns and their replacements, for every family.
_ALIASES = (
    # Beside a vision or audio tower, the text model has one of several prefixes.
    (r"^(model\.)?language_model\.(?=lm_head\.|model\.)", ""),
    (r"^model\.(language|text)_model\.", "model."),
    # `transformers` can save stacked experts as bare parameters, where all else has a ".weight".
    # A suffix marks the bias, or what a weight format keeps beside a matrix, such as its scales.
    (r"(\.experts\.[a-z_]+_proj)_bias$", r"\1.bias"),
    (r"(\.experts\.[a-z_]+_proj)(?:_weight)?(_\w+)?$", r"\1.weight\2"),
)


def model_name_of(name: str, aliases: Iterable[tuple[str, str]]) -> str:
    """Renames a tensor by each pattern and its replacement in turn."""
    for pattern, replacement in (*_ALIASES, *aliases):
        name = re.sub(pattern, replacement, name)
    return name


class Weights:
    def __init__(
        self, files: Sequence[WeightFile] | TensorFile, on_read: Callable[[int], None]
    ) -> None:
        self._on_read = on_read
        # A tensor's file, and its name there.
        self._stored = {name: (file, name) for file in open_files(files) for name in file.entries}
        self._accounted_for: set[str] = set()  # tensors, and whole modules
        self._format = WeightFormat()
        self._transposed: set[str] = set()  # modules
        self._schemes: dict[str, Scheme] = {}  # of modules whose own tensors do not show theirs

    def set_format(self, aliases: Iterable[tuple[str, str]], weight_format: WeightFormat) -> None:
        self._format = weight_format
        self._stored = {model_name_of(name, aliases): at for name, at in self._stored.items()}

    def transpose(self, outputs: Mapping[str, int]) -> None:
        """If those modules' stacks have the outputs last, they and their scales are read so.

        They are judged together, as a square one fits either way.
        """
        entries = {name: entry for name in outputs if (entry := self.entry(f"{name}.weight"))}
        if all(entry.shape[2:] == [outputs[name]] for name, entry in entries.items()):
            self._transposed.update(entries)

    def join_heads(self, keys: str, values: str, rows: HeadRows) -> None:
        """If each head's key and value share their blocks of scales, those modules are read so."""
        modules = _Module(self, keys, []), _Module(self, values, [])
        if scheme := scheme_by_head(self._format, *modules, rows):
            self._schemes |= {keys: scheme, values: scheme}

    def __contains__(self, name: str) -> bool:
        return name in self._stored or self.is_quantised(name)

    def is_quantised(self, name: str) -> bool:
        module, _, kind = name.rpartition(".")
        return kind == "weight" and self._format.holds(_Module(self, module, []))

    def read(self, name: str, *axes: int | Cut) -> Tensor:
        """A part of the tensor in floats: as stored, perhaps a view of the file, or dequantised."""
        if not self.is_quantised(name):
            return self.read_stored(name, list(map(whole, axes)), FLOATS)
        matrix: Tensor = self.read_quantised(name, *axes).dequantise()
        return matrix[(None,) * (len(axes) - 2)]

    def read_quantised(self, name: str, *axes: int | Cut) -> Quantised:
        """Any axis before the outputs and the inputs picks one matrix of a stack."""
        *stack, outputs, inputs = map(whole, axes)
        module = _Module(self, name.removesuffix(".weight"), stack)
        matrix = self._schemes.get(module.name, self._format).read(module, outputs, inputs)
        for suffix in _OFFSETS:
            self._leave_if_zeros(module.name + suffix)
        if matrix.encoding != "fp8" and matrix.group % SMALLEST_GROUP:
            raise StartupError(
                f"{name} is quantised in groups of {matrix.scales[0].size}, which is not "
                f"supported. Use a checkpoint whose groups are a multiple of {SMALLEST_GROUP}."
            )
        return matrix

    def read_integers(self, name: str, *shape: int) -> NDArray[np.int64]:
        stored = self.read_stored(name, list(map(whole, shape)), ("I64", "I32", "I16"))
        return stored.numpy().astype(np.int64)

    def leave(self, module: str) -> None:
        """Lets its tensors go unread: they are another rank's, or serve no purpose here."""
        self._accounted_for.add(module)

    def check_all_read(self, prefix: str) -> None:
        """A layer or a bias that the config leaves out would give fluent, wrong text."""
        for name in sorted(self._stored):
            if not name.startswith(prefix) or name.endswith(_DERIVED_BUFFER):
                continue
            modules = itertools.accumulate(name.split("."), "{}.{}".format)
            if self._accounted_for.isdisjoint(modules) and not self._format.has_no_use_for(name):
                raise StartupError(
                    f"the weights hold {self._stored[name][1]}, which the config has no use for. "
                    "Use the config.json that they came with."
                )

    def entry(self, name: str) -> Entry | None:
        if name not in self._stored:
            return None
        file, stored_name = self._stored[name]
        entry = file.entries[stored_name]
        return replace(entry, shape=self._as_stored(name, entry.shape))

    def read_stored(self, name: str, cuts: list[Cut], dtypes: Collection[str]) -> Tensor:
        file, stored_name = self._find(name)
        cuts = self._as_stored(name, cuts)
        entry, shape = file.entries[stored_name], [cut.of for cut in cuts]
        if entry.dtype not in dtypes:
            raise StartupError(
                f"{stored_name} is stored as {entry.dtype}, and the config implies "
                f"{' or '.join(dtypes)}. Use the config.json that the weights came with."
            )
        if entry.shape != shape:
            raise StartupError(
                f"{stored_name} has shape {entry.shape}, and the config implies {shape}. "
                "Use the config.json that the weights came with."
            )
        tensor = read_part(file, stored_name, [cut.span for cut in cuts])
        if entry.dtype == "U8" and "F8_E8M0" in dtypes:  # tools save these exponents as plain bytes
            tensor = tensor.view(torch.float8_e8m0fnu)
        self._accounted_for.add(name)
        self._on_read(tensor.nbytes)
        return tensor.permute(self._as_stored(name, list(range(tensor.ndim))))

    def _as_stored(self, name: str, axes: list[T]) -> list[T]:
        """A tensor's axes in the order of its file, or back."""
        if len(axes) == 3 and name.rpartition(".")[0] in self._transposed:
            return [axes[0], axes[2], axes[1]]
        return axes

    def _leave_if_zeros(self, name: str) -> None:
        if name not in self._accounted_for and (entry := self.entry(name)) and entry.bytes:
            file, stored_name = self._stored[name]
            if not file.read(stored_name, Span(0, len(entry.bytes))).any():
                self.leave(name)

    def _find(self, name: str) -> tuple[TensorFile, str]:
        if name not in self._stored:
            raise StartupError(f"the weights lack {name}. Use the config.json they came with.")
        return self._stored[name]


@dataclass(frozen=True, slots=True)
class _Module:
    """A `StoredModule`. `stack` picks one matrix, and is hidden from the format."""

    weights: Weights
    name: str
    stack: list[Cut]

    def dtype(self, tensor: str) -> str | None:
        entry = self.weights.entry(f"{self.name}.{tensor}")
        return entry.dtype if entry else None

    def shape(self, tensor: str) -> list[int] | None:
        entry = self.weights.entry(f"{self.name}.{tensor}")
        return entry.shape[len(self._stack_of(tensor)) :] if entry else None

    def read(self, tensor: str, axes: Sequence[int | Cut], dtypes: Collection[str]) -> Tensor:
        stack = self._stack_of(tensor)
        cuts = [*stack, *map(whole, axes)]
        part = self.weights.read_stored(f"{self.name}.{tensor}", cuts, dtypes)
        return part[(0,) * len(stack)]

    def _stack_of(self, tensor: str) -> list[Cut]:
        """A single scale serves the whole stack."""
        entry = self.weights.entry(f"{self.name}.{tensor}")
        return [] if entry and math.prod(entry.shape) == 1 else self.stack
