"""The files of a disk cache, as any number of workers share them. Every call may block for long.

A file appears whole, by a rename, and never changes. Its time says when it was last of use.
"""

import contextlib
import os
import secrets
import shutil
import stat
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# Raise it with any change to the files, or to the bits that the kernels put into a cache.
VERSION = 1
HEADER = b"splitserve kv %d\n" % VERSION
_ID = "id"
_UNFINISHED = ".tmp"
_ABANDONED_SECONDS = 600


class Contents(NamedTuple):
    id: str  # the same for all who have mounted the folder, at whichever path
    sizes: dict[str, int]  # least recently used first


class Folder:
    def __init__(self, parent: Path) -> None:
        self.path = parent.expanduser().absolute() / f"kv-v{VERSION}-user{os.geteuid()}"

    def scan(self) -> Contents:
        """Makes the folder, if it is new or has vanished."""
        self.make_private()
        files, cutoff = [], time.time() - _ABANDONED_SECONDS
        with os.scandir(self.path) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):  # another worker has evicted it
                    if not stat.S_ISREG((status := entry.stat(follow_symlinks=False)).st_mode):
                        continue
                    if not entry.name.endswith(_UNFINISHED):
                        files.append((status.st_mtime_ns, entry.name, status.st_size))
                    elif status.st_mtime < cutoff:
                        self.remove([entry.name])
        return Contents(self._id(), {name: size for _, name, size in sorted(files) if name != _ID})

    def touch(self, name: str) -> bool:
        """Whether it is there."""
        try:
            os.utime(self.path / name, ns=(time.time_ns(),) * 2)  # the system's own are coarse
        except FileNotFoundError:
            return False
        return True

    def begin(self) -> str:
        """The name of a new file, for ranks to write their parts into."""
        self._create(name := secrets.token_hex(16) + _UNFINISHED, HEADER)
        return name

    def finish(self, unfinished: str, name: str) -> None:
        self.touch(unfinished)
        (self.path / unfinished).rename(self.path / name)

    def remove(self, names: Iterable[str]) -> None:
        """One that resists is listed again by the next scan."""
        for name in names:
            with contextlib.suppress(OSError):
                (self.path / name).unlink()

    def free_bytes(self) -> int:
        self.make_private()
        return shutil.disk_usage(self.path).free

    def make_private(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        status = self.path.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise PermissionError(f"{self.path} is a link, or belongs to another user")
        if status.st_mode & 0o077:  # Kubernetes opens a volume to the pod's group
            self.path.chmod(0o700)

    def _id(self) -> str:
        with contextlib.suppress(FileExistsError):
            self._create(_ID, secrets.token_bytes(8))
        with (self.path / _ID).open("rb") as file:
            if not (id_ := file.read(8)):  # its maker was killed, or found the disk full
                self.remove([_ID])
        return id_.hex()

    def _create(self, name: str, data: bytes) -> None:
        descriptor = os.open(self.path / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
