"""The files of a cache folder that stands for a checkpoint whose weights are elsewhere."""

import tempfile
from pathlib import Path
from typing import TypeVar

import msgspec

from splitserve.common.base.errors import StartupError

Listing = TypeVar("Listing")


def read_listing(path: Path, kind: type[Listing]) -> Listing | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, msgspec.DecodeError) as error:
        raise StartupError(f"cannot read {path} ({error}). Delete it.") from None


def save(path: Path, content: bytes) -> None:
    """Whole or not at all, as other processes may be doing the same."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(content)
        Path(draft.name).replace(path)
    except OSError as error:
        raise StartupError(
            f"cannot save {path} ({error.strerror}). Set XDG_CACHE_HOME to a writable folder."
        ) from None


def file_version(path: Path) -> list[int]:
    """No program can set the time of the last change, unlike that of the last modification."""
    status = path.stat()
    return [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
