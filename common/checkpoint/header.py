"""The table of contents of a safetensors file."""

from dataclasses import dataclass

import msgspec

from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Span
from splitserve.common.checkpoint.stores import Readable

_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # as in the safetensors library
LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True, slots=True)
class Entry:
    dtype: str
    shape: list[int]
    bytes: Span  # in the file


class _Stored(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


def refuse_lfs_pointer(start: bytes, where: object) -> None:
    if start.startswith(LFS_POINTER):
        raise StartupError(f"{where} is only a Git LFS pointer. Run `git lfs pull` there.")


def read_header(file: Readable, size: int, where: object) -> dict[str, Entry]:
    """The tensors, in the order in which they follow from where the file then stands."""
    try:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if length > min(size, _LONGEST_HEADER):
            raise ValueError("it is not in the safetensors format")
        table = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        table.pop("__metadata__", None)
        stored = {name: msgspec.json.decode(raw, type=_Stored) for name, raw in table.items()}
        entries, first = {}, _LENGTH_BYTES + length
        at = first
        for name, one in sorted(stored.items(), key=lambda item: item[1].data_offsets):
            start, stop = (first + offset for offset in one.data_offsets)
            if not at == start <= stop:
                raise ValueError(f"{name} is out of place")
            if stop > size:
                raise ValueError(f"it ends before the end of {name}")
            entries[name], at = Entry(one.dtype, one.shape, Span(start, stop)), stop
        if at != size:
            raise ValueError(f"it has {size} bytes, of {at}")
    except (ValueError, msgspec.DecodeError) as error:
        raise StartupError(
            f"{where} is truncated or damaged ({error}). Delete it and download it again."
        ) from None
    return entries
