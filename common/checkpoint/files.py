"""Finds a checkpoint's files, in a folder, on the hub or in a bucket."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from splitserve.common.base.errors import StartupError
from splitserve.common.checkpoint import refusals
from splitserve.common.checkpoint.bucket import Bucket, copy_small_files
from splitserve.common.checkpoint.header import read_header
from splitserve.common.checkpoint.quantisation_files import (
    QUANTISATION_FILES,
    with_quantisation_files,
)
from splitserve.common.checkpoint.stores import StoredObject, is_url

_TEXT_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "model.safetensors.index.json",
    refusals.ADAPTER_CONFIG,
    *QUANTISATION_FILES,
]
_SINGLE_WEIGHTS_FILE = "model.safetensors"
_LFS_POINTER = b"version https://git-lfs"

WeightFile = Path | StoredObject


def total_bytes(files: Iterable[WeightFile]) -> int:
    return sum(file.stat().st_size if isinstance(file, Path) else file.size for file in files)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    folder: Path
    hub_id: str | None = None
    bucket: Bucket | None = None

    @classmethod
    def locate(cls, model: str, revision: str | None = None) -> "Checkpoint":
        """Fetches only the small files, so a model that cannot run costs no large download."""
        path = Path(model).expanduser()
        if not path.is_dir() and (is_url(model) or path.exists() or model.count("/") != 1):
            refusals.refuse_other_formats(model, [path.name])  # unlike a hub id, it may name a file
        if is_url(model) or path.is_dir():
            if revision is not None:
                raise StartupError(f"{model} is a folder, which has no revisions. Drop --revision.")
            folder = copy_small_files(model, _TEXT_FILES) if is_url(model) else path.resolve()
            checkpoint = cls(folder, bucket=Bucket.behind(folder))
        elif path.exists() or model.startswith((".", "/", "~")):
            raise StartupError(f"{model} is not a folder. Give a checkpoint's folder or a hub id.")
        else:
            # Imported late: it is slow to import, and the children of `up` are given a folder.
            from splitserve.common.checkpoint import hub

            checkpoint = cls(hub.download_snapshot(model, revision, _TEXT_FILES), model)
        checkpoint._check_format(model)
        return checkpoint

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.folder / name
        try:
            # From bytes, json detects UTF-16 and a byte order mark by itself.
            content = json.loads(path.read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read {path} as JSON ({error}). Repair the file.") from None
        if not isinstance(content, dict):
            raise StartupError(f"{path} does not hold a JSON object. Repair the file.")
        if name == "config.json":
            return with_quantisation_files(content, self.read_json)
        return content

    def weight_files(self) -> list[WeightFile]:
        """Downloads the hub's if need be, and no other copy of the weights in a repository."""
        names = [_SINGLE_WEIGHTS_FILE]
        index = self.read_json("model.safetensors.index.json").get("weight_map")
        bucket = self.bucket
        has_single = names[0] in bucket.objects if bucket else (self.folder / names[0]).is_file()
        if isinstance(index, dict) and index and not has_single:
            names = sorted(set(map(str, index.values())))
        if bucket:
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
            _check_weights_file(self.folder / name)
        return [self.folder / name for name in names]

    def _check_format(self, model: str) -> None:
        if (self.folder / refusals.ADAPTER_CONFIG).is_file():
            refusals.refuse_adapter(model, self.read_json(refusals.ADAPTER_CONFIG))
        if not (self.folder / "config.json").is_file():
            refusals.refuse_other_formats(model, self._file_names())
            raise StartupError(f"{model} has no config.json. Use a Hugging Face checkpoint.")
        # A GGUF file has its tokenizer inside, and often the original's config.json beside it.
        if not (self.folder / "tokenizer.json").is_file():
            refusals.refuse_other_formats(model, self._file_names(), refusals.GGUF)

    def _file_names(self) -> list[str]:
        """At the source, where there may be more than has been fetched."""
        if self.bucket:
            return list(self.bucket.objects)
        if self.hub_id:
            from splitserve.common.checkpoint import hub

            return hub.list_files(self.hub_id, self.folder.name)
        return [path.name for path in self.folder.glob("*")]


def _check_weights_file(path: Path) -> None:
    if not path.is_file():
        raise StartupError(
            f"{path} is missing. Use a complete checkpoint in the safetensors format."
        )
    try:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise StartupError(f"{path} is only a Git LFS pointer. Run `git lfs pull` there.")
            file.seek(0)
            read_header(file, path.stat().st_size, path.resolve())  # it names a tensor that is cut
        safe_open(path, framework="numpy")
    except (SafetensorError, OSError) as error:
        # In the hub's cache the path is a link, and deleting that would bring the same bytes back.
        raise StartupError(
            f"{path.resolve()} is truncated or damaged ({error}). Delete it and download it again."
        ) from None
