"""Reads parts of tensors from their files, on a disk or in a bucket."""

import math
import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Cut, Span
from splitserve.common.checkpoint.files import WeightFile
from splitserve.common.checkpoint.gguf.listing import GgufFile
from splitserve.common.checkpoint.header import Entry, read_header
from splitserve.common.checkpoint.stores import StoredObject
from splitserve.common.checkpoint.streamed import StreamedFiles
from splitserve.common.checkpoint.weight_formats.gguf import BLOCK_TYPES

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    **dict.fromkeys(BLOCK_TYPES, torch.uint8),
}


class TensorFile(Protocol):
    entries: dict[str, Entry]

    def read(self, name: str, span: Span) -> Tensor:
        """Those bytes of the tensor."""


class LocalFile:
    """Each read is a mapping of its own, so the file leaves memory as its tensors are packed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            self.entries = read_header(file, path.stat().st_size, path)

    def read(self, name: str, span: Span) -> Tensor:
        start = self.entries[name].bytes.start + span.start
        skew = start % mmap.ALLOCATIONGRANULARITY
        with self._path.open("rb") as file:
            size, access = skew + len(span), mmap.ACCESS_COPY
            memory = mmap.mmap(file.fileno(), size, access=access, offset=start - skew)
        return torch.frombuffer(memory, dtype=torch.uint8, offset=skew)


class LocalGguf(LocalFile):
    """Puts the rows of queries and keys back in Hugging Face's order."""

    def __init__(self, file: GgufFile) -> None:
        self._path, self._listed = file.path, file.entries
        self.entries = dict(file.entries)

    def read(self, name: str, span: Span) -> Tensor:
        entry = self._listed[name]
        if not entry.interleaved_heads:
            return super().read(name, span)
        size = len(entry.bytes)
        head, row = size // entry.interleaved_heads, size // entry.shape[0]
        heads = Cut(span, size).widened(head).span
        pairs = super().read(name, heads).view(len(heads) // head, -1, 2, row)
        return pairs.transpose(1, 2).flatten()[span.within(heads)]


class OfferedFile(TensorFile, Protocol):
    """A trainer's tensors."""

    digest: bytes

    def confirm(self) -> None:
        """Raises unless all that has been read is what the digest stands for."""


def open_files(files: Sequence[WeightFile] | TensorFile) -> list[TensorFile]:
    if not isinstance(files, Sequence):
        return [files]
    opened: list[TensorFile] = [LocalFile(file) for file in files if isinstance(file, Path)]
    opened += [LocalGguf(file) for file in files if isinstance(file, GgufFile)]
    if objects := [file for file in files if isinstance(file, StoredObject)]:
        opened.append(StreamedFiles(objects))
    return opened


def read_part(file: TensorFile, name: str, spans: list[Span]) -> Tensor:
    """Cut columns come as whole rows, so the pieces of a transposed matrix ask for one range."""
    entry = file.entries[name]
    shape, dtype = entry.shape, DTYPES.get(entry.dtype)
    if dtype is None or math.prod(shape) * dtype.itemsize != len(entry.bytes):
        raise StartupError(f"{name} is no {entry.dtype} of {shape}. Replace its file.")
    sizes = list(map(len, spans))
    if not all(sizes):
        return torch.empty(sizes, dtype=dtype)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    first = sum(span.start * stride for span, stride in zip(spans, strides, strict=True))
    last = sum((span.stop - 1) * stride for span, stride in zip(spans, strides, strict=True))
    before, after = (spans[-1].start, shape[-1] - spans[-1].stop) if len(shape) > 1 else (0, 0)
    data = file.read(name, Span(first - before, last + 1 + after) * dtype.itemsize)
    return data.view(dtype)[before:].as_strided(sizes, strides)
