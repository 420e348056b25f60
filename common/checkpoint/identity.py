"""Tells models apart, however they are split into files or between ranks."""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from typing import Any

import xxhash

from splitserve.common.base.resources import cache_folder
from splitserve.common.checkpoint.cached import file_version
from splitserve.common.checkpoint.files import Checkpoint, WeightFile, total_bytes
from splitserve.common.checkpoint.gguf.listing import GgufFile
from splitserve.common.checkpoint.header import Entry, read_header
from splitserve.common.checkpoint.stores import Readable, StoredObject, store_for
from splitserve.common.telemetry.progress import Progress

logger = logging.getLogger(__name__)

_CACHE_VERSION = 1
_READ_BYTES = 1 << 20
_THREADS = 8


@dataclass(frozen=True, slots=True)
class Identity:
    """Digests. Workers exchange state only if all three are equal."""

    config: bytes
    weights: bytes
    tokenizer: bytes

    @classmethod
    def of(cls, checkpoint: Checkpoint, with_weights: bool = True) -> "Identity":
        weights = weights_digest(checkpoint.weight_files() if with_weights else [])
        return cls(config_digest(checkpoint), weights, tokenizer_digest(checkpoint))

    def with_long_rotations(self) -> "Identity":
        """LongRoPE's second table changes every key, just as other weights would."""
        return replace(self, weights=hashlib.sha256(self.weights + b"long_factor").digest())

    @property
    def fingerprint(self) -> bytes:
        return hashlib.sha256(b"".join(astuple(self))).digest()

    @property
    def version(self) -> str:
        return version_of(self.fingerprint)

    def differences(self, other: "Identity") -> str:
        """Such as "config and weights"."""
        names = [field.name for field in fields(self)]
        return " and ".join(name for name in names if getattr(self, name) != getattr(other, name))


def version_of(fingerprint: bytes) -> str:
    """As clients see it."""
    return fingerprint[:8].hex()


def config_digest(checkpoint: Checkpoint) -> bytes:
    """Equal for one architecture, whichever release saved or reads its config."""
    config = checkpoint.read_json("config.json")
    if processor := checkpoint.image_processor():
        config = config | {"preprocessor_config": processor}
    return _json_digest(config, "transformers_version", "_name_or_path")


def tokenizer_digest(checkpoint: Checkpoint) -> bytes:
    """Empty if there is no tokenizer."""
    if not (path := checkpoint.file("tokenizer.json")).is_file():
        return b""
    digests = _remembered(path, lambda _: {path.name: _parsed_tokenizer_digest(checkpoint).hex()})
    return bytes.fromhex(*digests.values())


def _parsed_tokenizer_digest(checkpoint: Checkpoint) -> bytes:
    tokenizer = checkpoint.read_json("tokenizer.json")
    model = tokenizer.get("model")
    if isinstance(model, dict) and isinstance(merges := model.get("merges"), list):
        # Older releases of `tokenizers` save a merge as one string.
        model["merges"] = [m.split(" ") if isinstance(m, str) else m for m in merges]
    return _json_digest(tokenizer, "version", "padding", "truncation") if tokenizer else b""


def weights_digest(files: Sequence[WeightFile]) -> bytes:
    """Of every byte of every tensor. A file that has not changed is read only once."""
    progress = Progress("Fingerprinting weights", total_bytes(files))
    tensors: dict[str, str] = {}

    def digests_of(file: WeightFile) -> dict[str, str]:
        return _remembered(file, lambda where: _tensor_digests(file, where, progress))

    with ThreadPoolExecutor(_THREADS) as threads:
        for digests in threads.map(digests_of, files):
            tensors |= digests
    return _json_digest(tensors)


def _remembered(file: WeightFile, digest: Callable[[str], dict[str, str]]) -> dict[str, str]:
    """What `digest` gives for the file's path or URL, unless that version has been seen before."""
    stamp: list[object] = [_CACHE_VERSION]
    if not isinstance(file, StoredObject):
        path = file if isinstance(file, Path) else file.path
        where = str(path.resolve())
        stamp += file_version(path)
    else:
        where = file.url
        stamp += [file.size, file.version]
    name = hashlib.sha256(os.fsencode(where)).hexdigest()
    note = cache_folder() / "fingerprints" / f"{name}.json"
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        if (saved := json.loads(note.read_bytes()))["stamp"] == stamp:
            return dict(saved["tensors"])

    tensors = digest(where)
    try:
        note.parent.mkdir(parents=True, exist_ok=True)
        draft = note.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps({"stamp": stamp, "tensors": tensors}))
        draft.replace(note)
    except OSError as error:
        logger.info("Every start will read %s again (%s). Set XDG_CACHE_HOME.", file.name, error)
    return tensors


def _tensor_digests(file: WeightFile, where: str, progress: Progress) -> dict[str, str]:
    digests = {}
    for name, entry, stream in _each_tensor(file, where):
        digest = xxhash.xxh3_128(f"{entry.dtype} {entry.shape}".encode())
        for piece in entry.bytes.pieces(_READ_BYTES):
            digest.update(stream.read(len(piece)))
        digests[name] = digest.hexdigest()
        progress.advance(len(entry.bytes))
    return digests


def _each_tensor(file: WeightFile, where: str) -> Iterator[tuple[str, Entry, Readable]]:
    """The stream stands at the tensor's start, as long as each is read whole."""
    if isinstance(file, GgufFile):
        with file.path.open("rb") as local:
            for name, padded in file.entries.items():
                local.seek(padded.bytes.start)
                yield name, padded, local
        return
    with file.open("rb") if isinstance(file, Path) else store_for(where).open(file) as stream:
        for name, entry in read_header(stream, total_bytes([file]), where).items():
            yield name, entry, stream


def _json_digest(values: dict[str, Any], *ignored: str) -> bytes:
    kept = {key: value for key, value in values.items() if key not in ignored}
    return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).digest()
