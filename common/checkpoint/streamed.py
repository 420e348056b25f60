"""Tensors that go from a bucket to memory, through the Run:ai Model Streamer.

A rank fetches only the bytes that it asks for. One request for each tensor would leave the link
idle, so on reaching a layer it fetches at once all that it asked for in earlier ones.
"""

import os
import re
import weakref
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from splitserve.common.base.bugs import BUGS
from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Span
from splitserve.common.checkpoint.header import Entry, read_header
from splitserve.common.checkpoint.stores import S3, StoredObject, store_for

_LAYER = re.compile(r"(.*?\.)(\d+)(\..*)")


class _Part(NamedTuple):
    name: str
    bytes: Span  # of the tensor


class StreamedFiles:
    """All the files of a checkpoint, as one `TensorFile`."""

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

        self.entries = {name: entry for name, (_, entry) in self._tensors.items()}
        self._credentials = S3Credentials(endpoint=endpoint)
        self._streamer = FileStreamer().__enter__()
        weakref.finalize(self, self._streamer.__exit__, None, None, None)
        # Of each read so far: its name before and after the layer's number, and its bytes.
        self._past_reads: set[tuple[str, str, Span]] = set()
        self._layer = ""
        self._fetched: dict[_Part, Tensor] = {}

    def read(self, name: str, span: Span) -> Tensor:
        part = _Part(name, span)
        layer = name.rpartition(".")[0]  # a module outside the layers counts as one
        if match := _LAYER.fullmatch(name):
            before, layer, after = match.groups()
            self._past_reads.add((before, after, part.bytes))
        if layer != self._layer:
            self._layer = layer
            self._fetched.clear()
            likely = (_Part(start + layer + end, span) for start, end, span in self._past_reads)
            self._fetched = self._fetch(filter(self._exists, likely)) if match else {}
        # A part is kept until its layer is done: the pieces of a quantised matrix share some.
        if part not in self._fetched:
            self._fetched |= self._fetch([part])
        return self._fetched[part]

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
