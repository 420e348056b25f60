"""Tensors that go from a bucket to memory, through the Run:ai Model Streamer.

A rank fetches only the bytes that it asks for. One request for each tensor would leave the link
idle, so on reaching a layer it fetches at once all that it asked for in earlier ones.
"""

import math
import os
import re
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from splitserve.common.base.bugs import BUGS
from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Span
from splitserve.common.checkpoint.header import Entry, read_header
from splitserve.common.checkpoint.stores import S3, StoredObject, store_for

_LAYER = re.compile(r"(.*?\.)(\d+)(\..*)")
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class _Part(NamedTuple):
    name: str
    bytes: Span  # of the tensor


class StreamedFiles:
    """All the files of a checkpoint, as one that was opened with `safe_open`."""

    def __init__(self, objects: list[StoredObject]) -> None:
        self._tensors: dict[str, tuple[str, Entry]] = {}
        store, endpoint = store_for(objects[0].url), None
        for stored in objects:
            with store.open(stored) as file:
                header = read_header(file, stored.size, stored.url)
            self._tensors |= {name: (stored.url, entry) for name, entry in header.items()}
        if isinstance(store, S3) and (endpoint := store.own_endpoint):
            # As boto3 does: other servers seldom have a host name for each bucket.
            os.environ.setdefault("RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING", "0")
        os.environ.setdefault("RUNAI_STREAMER_LOG_LEVEL", "WARNING")
        from runai_model_streamer import FileStreamer
        from runai_model_streamer.s3_utils.s3_utils import S3Credentials

        self._credentials = S3Credentials(endpoint=endpoint)
        self._streamer = FileStreamer().__enter__()
        weakref.finalize(self, self._streamer.__exit__, None, None, None)
        # Of each read so far: its name before and after the layer's number, and its bytes.
        self._past_reads: set[tuple[str, str, Span]] = set()
        self._layer = ""
        self._prefetched: dict[_Part, Tensor] = {}

    def keys(self) -> list[str]:
        return list(self._tensors)

    def get_slice(self, name: str) -> "_Slice":
        return _Slice(self, name, self._tensors[name][1])

    def read(self, part: _Part) -> Tensor:
        if match := _LAYER.fullmatch(part.name):
            before, layer, after = match.groups()
            self._past_reads.add((before, after, part.bytes))
            if layer != self._layer:
                self._layer = layer
                self._prefetched.clear()
                likely = (_Part(start + layer + end, span) for start, end, span in self._past_reads)
                self._prefetched = self._fetch(filter(self._exists, likely))
        return self._prefetched.pop(part) if part in self._prefetched else self._fetch([part])[part]

    def _exists(self, part: _Part) -> bool:
        known = self._tensors.get(part.name)
        return known is not None and part.bytes.stop <= len(known[1].bytes)

    def _fetch(self, parts: Iterable[_Part]) -> dict[_Part, Tensor]:
        from runai_model_streamer import FileChunks

        def offset(part: _Part) -> int:
            return self._tensors[part.name][1].bytes.start + part.bytes.start

        by_url: dict[str, list[_Part]] = {}
        for part in sorted(parts, key=offset):
            by_url.setdefault(self._tensors[part.name][0], []).append(part)
        files = list(by_url.values())
        requests = [
            FileChunks(number, url, list(map(offset, own)), [len(part.bytes) for part in own])
            for number, (url, own) in enumerate(by_url.items())
        ]
        try:
            self._streamer.stream_files(requests, self._credentials, owned=False)
            # Copies, as the streamer reuses its buffers.
            return {files[f][n]: data[0].clone() for f, n, data in self._streamer.get_chunks()}
        except BUGS:
            raise
        except Exception as error:  # the streamer's exceptions share no other base
            raise StartupError(
                f"cannot stream {next(iter(by_url))} ({error}). Check the network and the region, "
                "or set RUNAI_STREAMER_LOG_TO_STDERR=1 to see why."
            ) from None


@dataclass(frozen=True, slots=True)
class _Slice:
    files: StreamedFiles
    name: str
    entry: Entry

    def get_shape(self) -> list[int]:
        return self.entry.shape

    def get_dtype(self) -> str:
        return self.entry.dtype

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Tensor:
        """Fetches from the part's first element to its last, so cut columns come as whole rows."""
        shape, dtype = self.entry.shape, _DTYPES.get(self.entry.dtype)
        if dtype is None or math.prod(shape) * dtype.itemsize != len(self.entry.bytes):
            raise StartupError(
                f"{self.name} is no {self.entry.dtype} of {shape}. Replace its file."
            )
        view = torch.empty(shape, dtype=dtype, device="meta")[index]
        if not view.numel():
            return torch.empty(view.shape, dtype=dtype)
        first = int(view.storage_offset())
        last = first + sum(
            (n - 1) * step for n, step in zip(view.shape, view.stride(), strict=True)
        )
        data = self.files.read(_Part(self.name, Span(first, last + 1) * dtype.itemsize))
        return data.view(dtype).as_strided(view.shape, view.stride())
