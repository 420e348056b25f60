"""Finds a model's GGUF files, and the folder that stands for them."""

import contextlib
import hashlib
import re
from collections.abc import Collection
from pathlib import Path

from splitserve.common.base.errors import StartupError
from splitserve.common.base.resources import cache_folder
from splitserve.common.checkpoint.cached import file_version, save
from splitserve.common.checkpoint.gguf.listing import LISTING

_CACHE_VERSION = 1  # raise it whenever a file would be translated differently
_TRANSLATED = "config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"
_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_NO_MODEL = re.compile(r"mmproj[^/]*$|(^|[/.])imatrix[^/.]*\.gguf$", re.IGNORECASE)


def is_gguf_file(path: Path) -> bool:
    """By its name, or by its start: Ollama names its files for their digests."""
    with contextlib.suppress(OSError):
        if path.is_file() and path.suffix.lower() == ".gguf":
            return True
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4) == b"GGUF"
    return False


def models_among(names: Collection[str]) -> list[str]:
    """One file of each. A model that is there both whole and in parts counts as the whole one."""
    found = [
        name for name in names if name.lower().endswith(".gguf") and not _NO_MODEL.search(name)
    ]
    found.sort(key=lambda name: (len(name), name), reverse=True)
    return sorted({_PART.sub("", name): name for name in found}.values())


def choose_model(model: str, names: Collection[str], tag: str | None) -> str:
    """`tag` is a file's name, or a word of it such as Q4_K_M."""
    if tag and tag in names and tag.lower().endswith(".gguf"):
        return tag
    models = models_among(names)
    word = re.compile(rf"(^|[-./_]){re.escape(tag or '')}[-.]", re.IGNORECASE)
    matching = [name for name in models if tag is None or word.search(name)]
    if len(matching) == 1:
        return matching[0]
    if not models:
        raise StartupError(f"found no GGUF file for {model}. Check the name and the network.")
    problem = "could be any" if matching else "is none"
    raise StartupError(
        f"{model} {problem} of {', '.join(matching or models):.2000}. "
        "Name one, by its path or as REPO:NAME."
    )


def translated_folder(folder: Path, name: str, hub_id: str | None = None) -> Path:
    """It is named for the versions of the files, so each is translated once.

    With `hub_id`, `folder` is the snapshot that they have been or would be downloaded to.
    """
    names = [name]
    if part := _PART.search(name):
        numbers = range(1, max(1, int(part[1])) + 1)
        names = [_PART.sub(f"-{number:05}-of-{part[1]}", name) for number in numbers]
    versions = [_version(folder / name) for name in names] if hub_id is None else hub_id
    key = hashlib.sha256(ascii([_CACHE_VERSION, str(folder), names, versions]).encode())
    cached = cache_folder() / "gguf" / key.hexdigest()[:32]
    if not all((cached / file).is_file() for file in (*_TRANSLATED, LISTING)):
        # Imported late, as only the first start needs the `gguf` package.
        from splitserve.common.checkpoint.gguf.translation import translate

        for file, content in translate(folder, names, hub_id).items():
            save(cached / file, content)
    return cached


def _version(path: Path) -> list[int]:
    try:
        return file_version(path)
    except OSError as error:
        raise StartupError(
            f"cannot read {path} ({error.strerror}). Put all the model's parts in one folder."
        ) from None
