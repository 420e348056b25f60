"""Finds a checkpoint's files, in a folder, on the hub or in a bucket."""

import fnmatch
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from splitserve.common.base.errors import StartupError
from splitserve.common.checkpoint import refusals
from splitserve.common.checkpoint.bucket import Bucket, copy_small_files
from splitserve.common.checkpoint.gguf.finding import (
    choose_model,
    is_gguf_file,
    models_among,
    translated_folder,
)
from splitserve.common.checkpoint.gguf.listing import GgufFile, Listing
from splitserve.common.checkpoint.header import LFS_POINTER, Entry, read_header, refuse_lfs_pointer
from splitserve.common.checkpoint.quantisation_files import (
    QUANTISATION_FILES,
    with_quantisation_files,
)
from splitserve.common.checkpoint.stores import StoredObject, is_url, store_for

_TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json"
_TIKTOKEN_FILES = "tekken.json", "tiktoken.model"
_TEXT_FILES = [
    "config.json",
    "generation_config.json",
    *_TOKENIZER_FILES,
    *_TIKTOKEN_FILES,
    "special_tokens_map.json",
    "preprocessor_config.json",
    "processor_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "model.safetensors.index.json",
    refusals.ADAPTER_CONFIG,
    *QUANTISATION_FILES,
]
_SINGLE_WEIGHTS_FILE = "model.safetensors"

WeightFile = Path | StoredObject | GgufFile


def total_bytes(files: Iterable[WeightFile]) -> int:
    return sum(file.stat().st_size if isinstance(file, Path) else file.size for file in files)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    folder: Path
    hub_id: str | None = None
    bucket: Bucket | None = None
    gguf: Listing | None = None

    @classmethod
    def locate(cls, model: str, revision: str | None = None) -> "Checkpoint":
        """Fetches only the small files, so a model that cannot run costs no large download."""
        path = Path(model).expanduser()
        is_file = is_gguf_file(path)
        is_hub_id = not (is_url(model) or path.exists()) and model.partition(":")[0].count("/") == 1
        if not (path.is_dir() or is_file or is_hub_id):
            refusals.refuse_other_formats(model, [path.name])
        if revision is not None and (is_url(model) or path.is_dir() or is_file):
            what = "file" if is_file else "folder"
            raise StartupError(f"{model} is a {what}, which has no revisions. Drop --revision.")
        if is_file:
            return cls._in(translated_folder(path.parent.resolve(), path.name))
        tag = None
        if is_url(model) or path.is_dir():
            checkpoint = cls._in(
                copy_small_files(model, _TEXT_FILES) if is_url(model) else path.resolve()
            )
        elif path.exists() or model.startswith((".", "/", "~")):
            raise StartupError(
                f"{model} is not a folder. Give a checkpoint's folder, a GGUF file or a hub id."
            )
        else:
            # Imported late: it is slow to import, and the children of `up` are given a folder.
            from splitserve.common.checkpoint import hub

            hub_id, _, tag = model.partition(":")
            checkpoint = cls(hub.download_snapshot(hub_id, revision, _TEXT_FILES), hub_id)
        if tag or checkpoint._has_only_gguf():
            name = choose_model(model, checkpoint._file_names(), tag or None)
            return cls._in(translated_folder(checkpoint.folder, name, checkpoint.hub_id))
        checkpoint._check_format(model)
        return checkpoint

    @classmethod
    def _in(cls, folder: Path) -> "Checkpoint":
        gguf = Listing.behind(folder)
        return cls(folder, gguf.hub_id if gguf else None, Bucket.behind(folder), gguf)

    def file(self, name: str) -> Path:
        """A small file's path. Without a tokenizer.json, one is made from any other vocabulary."""
        path = self.folder / name
        is_lacking = not (path.is_file() or (self.folder / "tokenizer.json").is_file())
        if name in _TOKENIZER_FILES and is_lacking:
            for vocabulary in filter(Path.is_file, map(self.folder.joinpath, _TIKTOKEN_FILES)):
                from splitserve.common.checkpoint.tiktoken_files import translated_tokenizer

                config = read_json(self.folder / "tokenizer_config.json")
                return translated_tokenizer(vocabulary, config) / name
        return path

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        content = read_json(self.file(name))
        if name == "config.json" and content:
            return with_quantisation_files(content, self.read_json)
        return content

    def image_processor(self) -> dict[str, Any]:
        """Its settings. Empty if there are none."""
        nested = self.read_json("processor_config.json").get("image_processor")
        return nested if isinstance(nested, dict) else self.read_json("preprocessor_config.json")

    def weight_files(self) -> list[WeightFile]:
        """Downloads the hub's if need be, and no other copy of the weights in a repository."""
        if self.gguf:
            return [*self.gguf.weight_files()]
        names = sorted(set(map(str, self._index().values()))) or [_SINGLE_WEIGHTS_FILE]
        if bucket := self.bucket:
            if not bucket.objects.keys() >= set(names):
                refusals.refuse_other_formats(bucket.url, self._file_names())
            return [bucket.weight_file(name) for name in names]
        for name in names:
            if self.hub_id and not (self.folder / name).is_file():
                from splitserve.common.checkpoint import hub

                hub.download_file(self.hub_id, self.folder.name, name)
            if not (self.folder / name).is_file():
                refusals.refuse_other_formats(self.hub_id or str(self.folder), self._file_names())
                if self.hub_id:
                    raise StartupError(f"{self.hub_id} lacks {name}. Use a complete checkpoint.")
            check_weights_file(self.folder / name)
        return [self.folder / name for name in names]

    def tensor_names(self) -> list[str]:
        """Of a checkpoint in shards, it fetches no weights."""
        if index := self._index():
            return list(index)
        return [name for file in self.weight_files() for name in _header(file)]

    def _index(self) -> dict[str, Any]:
        """The file of each tensor. Empty unless the weights are in shards."""
        index = self.read_json("model.safetensors.index.json").get("weight_map")
        single, bucket = _SINGLE_WEIGHTS_FILE, self.bucket
        has_single = single in bucket.objects if bucket else (self.folder / single).is_file()
        return index if isinstance(index, dict) and not has_single else {}

    def _check_format(self, model: str) -> None:
        if (self.folder / refusals.ADAPTER_CONFIG).is_file():
            refusals.refuse_adapter(model, self.read_json(refusals.ADAPTER_CONFIG))
        if not (self.folder / "config.json").is_file():
            refusals.refuse_other_formats(model, self._file_names())
            raise StartupError(f"{model} has no config.json. Use a Hugging Face checkpoint.")
        if self.bucket and not (self.folder / "tokenizer.json").is_file():
            refusals.refuse_other_formats(model, self._file_names(), refusals.GGUF)

    def _has_only_gguf(self) -> bool:
        """A GGUF file has its tokenizer inside, and often the original's config.json beside it."""
        is_usual = all((self.folder / name).is_file() for name in ("config.json", "tokenizer.json"))
        if self.bucket or (self.hub_id and is_usual):  # not worth a request to the hub
            return False
        names = self._file_names()
        return bool(models_among(names)) and not fnmatch.filter(names, "model*.safetensors")

    def _file_names(self) -> list[str]:
        """At the source, where there may be more than has been fetched."""
        if self.bucket:
            return list(self.bucket.objects)
        if self.hub_id:
            from splitserve.common.checkpoint import hub

            cached = [str(path.relative_to(self.folder)) for path in self.folder.rglob("*")]
            return hub.list_files(self.hub_id, self.folder.name) or cached
        return [path.name for path in self.folder.glob("*")]


def _header(file: WeightFile) -> Mapping[str, Entry]:
    if isinstance(file, GgufFile):
        return file.entries
    with file.open("rb") if isinstance(file, Path) else store_for(file.url).open(file) as stream:
        return read_header(stream, total_bytes([file]), file.name)


def read_json(path: Path) -> dict[str, Any]:
    try:
        # From bytes, json detects UTF-16 and a byte order mark by itself.
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path} as JSON ({error}). Repair the file.") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object. Repair the file.")
    return content


def check_weights_file(path: Path) -> None:
    if not path.is_file():
        raise StartupError(
            f"{path} is missing. Use a complete checkpoint in the safetensors format."
        )
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(file.read(len(LFS_POINTER)), path)
            file.seek(0)
            read_header(file, path.stat().st_size, path.resolve())  # it names a tensor that is cut
        safe_open(path, framework="numpy")
    except (SafetensorError, OSError) as error:
        # In the hub's cache the path is a link, and deleting that would bring the same bytes back.
        raise StartupError(
            f"{path.resolve()} is truncated or damaged ({error}). Delete it and download it again."
        ) from None
