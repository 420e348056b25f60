"""The metadata and the table of tensors at the start of a GGUF file."""

import struct
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType, GGUFEndian, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import DTypeLike, NDArray

from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Span
from splitserve.common.checkpoint.header import refuse_lfs_pointer

_FIRST_READ = 1 << 20
_LONGEST_HEADER = 1 << 26  # the largest vocabularies take a quarter of this
_LENGTH = struct.Struct("<Q")
_TYPE_NAMES = {int(kind): kind.name for kind in GGMLQuantizationType}


class TensorInfo(NamedTuple):
    name: str
    type: str
    shape: list[int]  # as torch orders the axes
    start: int  # in the file


@dataclass(frozen=True, slots=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[TensorInfo]


def read_header(read: Callable[[Span], bytes], size: int, where: str) -> Header:
    """Nothing says how long a header is, so it reads more and more of the file until it has it."""
    with tempfile.NamedTemporaryFile() as start:
        length = _FIRST_READ
        while True:
            data = read(Span(start.tell(), min(length, size)))
            refuse_lfs_pointer(data, where)
            start.write(data)
            start.flush()
            try:
                return _HeaderReader(Path(start.name)).header()
            except EOFError:
                if length >= min(size, _LONGEST_HEADER):
                    raise _damaged(where, "its header has no end") from None
            except (ValueError, KeyError) as error:
                raise _damaged(where, str(error.args[0])) from None
            length *= 4


def _damaged(where: str, reason: str) -> StartupError:
    return StartupError(f"{where} is truncated, damaged or not GGUF ({reason:.200}). Replace it.")


class _HeaderReader(GGUFReader):
    """The package's reader, which here stops at the header's end and checks that it gets there.

    It also takes an array at once. Element by element, a vocabulary takes it many seconds.
    """

    def header(self) -> Header:
        metadata = {name: _value(field) for name, field in self.fields.items()}
        return Header(metadata, self._infos)

    def _get(
        self,
        offset: int,
        dtype: DTypeLike,
        count: int = 1,
        override_order: Literal["I", "S", "<"] | None = None,
    ) -> NDArray[Any]:
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        if self.endianess != GGUFEndian.LITTLE:
            raise ValueError("it is big-endian")
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if kind == GGUFValueType.STRING:
            values, stop = self._strings(start, count)
        else:
            values = self._get(start, self.gguf_scalar_to_np[kind], count)
            stop = start + values.nbytes
        return stop - orig_offs, [values], [0], [GGUFValueType.ARRAY, kind]

    def _strings(self, at: int, count: int) -> tuple[NDArray[Any], int]:
        data, strings = self.data.tobytes(), []
        for _ in range(count):
            start = at + _LENGTH.size
            if start > len(data) or (at := start + _LENGTH.unpack_from(data, at)[0]) > len(data):
                raise EOFError
            strings.append(data[start:at].decode())
        return np.array(strings, dtype=object), at

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self._infos = []
        for field in fields:
            shape, [kind], [offset] = (part.tolist() for part in field.parts[3:])
            name = _TYPE_NAMES.get(kind, f"type {kind}")
            self._infos.append(TensorInfo(field.name, name, shape[::-1], int(start_offs) + offset))


def _value(field: ReaderField) -> Any:
    if field.types[0] == GGUFValueType.ARRAY:
        return field.parts[-1].tolist()
    if field.types[0] == GGUFValueType.FLOAT32:
        return float(str(field.parts[-1][0]))  # 0.6, and not 0.6000000238
    return field.contents()
