"""Translates the headers of a model's GGUF files into the files of a folder."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Span
from splitserve.common.checkpoint.gguf.architecture import ROPE_FACTORS, Architecture
from splitserve.common.checkpoint.gguf.header import read_header
from splitserve.common.checkpoint.gguf.listing import LISTING, GgufFile, Listing
from splitserve.common.checkpoint.gguf.tensors import list_entries, storage_config
from splitserve.common.checkpoint.gguf.tokenizer import Vocabulary

_SAMPLING = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


def translate(folder: Path, names: list[str], hub_id: str | None) -> dict[str, bytes]:
    """Of files that are still on the hub, it reads only the start. The listing comes last."""
    files = [_describe(folder, name, hub_id) for name in names]
    places = [f"{hub_id or folder}/{name}" for name in names]
    headers = [
        read_header(partial(_read, file, hub_id), file.size, place)
        for file, place in zip(files, places, strict=True)
    ]
    metadata, where = headers[0].metadata, places[0]
    if (parts := metadata.get("split.count") or 1) != len(files):
        raise StartupError(
            f"{where} is one of {parts!r:.20} parts, and its name says {len(files)}. "
            "Give the parts the names that llama-gguf-split gave them."
        )
    tensors = [header.tensors for header in headers]
    architecture = Architecture(metadata, {one.name for part in tensors for one in part}, where)
    vocabulary = Vocabulary.read(metadata, where)
    vocab_size, rope_factors = len(vocabulary.tokens), None
    listed = list_entries(tensors, architecture.tensors(vocab_size), where)
    files = [replace(file, entries=entries) for file, entries in zip(files, listed, strict=True)]
    for file in files:
        file.check_whole(file.size, None if file.path.is_file() else f"{hub_id}/{file.name}")
        if entry := file.entries.pop(ROPE_FACTORS, None):
            rope_factors = np.frombuffer(_read(file, hub_id, entry.bytes), np.float32).tolist()
    ends = {"bos_token_id": vocabulary.bos_token_id, "eos_token_id": vocabulary.end_ids()}
    storage = storage_config([entry for file in files for entry in file.entries.values()])
    sampling = {name: metadata[key] for name, key in _SAMPLING.items() if key in metadata}
    configs = {
        "config.json": architecture.config(vocab_size, rope_factors) | storage | ends,
        "generation_config.json": sampling | ends,
        "tokenizer_config.json": vocabulary.tokenizer_config(),
    }
    return {name: json.dumps(values, indent=2).encode() for name, values in configs.items()} | {
        "tokenizer.json": vocabulary.tokenizer_json(where).encode(),
        LISTING: msgspec.json.encode(Listing(files, hub_id)),
    }


def _describe(folder: Path, name: str, hub_id: str | None) -> GgufFile:
    if hub_id and not (folder / name).is_file():
        from splitserve.common.checkpoint import hub

        return GgufFile(str(folder), name, hub.file_size(hub_id, folder.name, name), None, {})
    status = (folder / name).stat()
    return GgufFile(str(folder), name, status.st_size, None if hub_id else status.st_mtime_ns, {})


def _read(file: GgufFile, hub_id: str | None, span: Span) -> bytes:
    if hub_id and not file.path.is_file():
        from splitserve.common.checkpoint import hub

        return hub.read_range(hub_id, Path(file.folder).name, file.name, span)
    try:
        with file.path.open("rb") as stream:
            stream.seek(span.start)
            return stream.read(len(span))
    except OSError as error:
        raise StartupError(f"cannot read {file.path} ({error.strerror}). Check it.") from None
