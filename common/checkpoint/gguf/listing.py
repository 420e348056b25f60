"""Where the tensors are, for a folder that stands for a GGUF checkpoint."""

from dataclasses import dataclass
from pathlib import Path

from splitserve.common.base.errors import StartupError
from splitserve.common.checkpoint.cached import read_listing
from splitserve.common.checkpoint.header import Entry

LISTING = "splitserve-gguf.json"


@dataclass(frozen=True, slots=True)
class GgufEntry(Entry):
    """A quantised tensor's shape ends with the blocks in a row and the bytes in a block."""

    name: str  # in the file
    interleaved_heads: int = 0  # llama.cpp stores the two rows that rotate together side by side


@dataclass(frozen=True, slots=True)
class GgufFile:
    folder: str
    name: str  # in the folder, or in the repository
    size: int
    modified: int | None  # unless it is the hub's
    entries: dict[str, GgufEntry]  # by Hugging Face's names

    @property
    def path(self) -> Path:
        return Path(self.folder, self.name)

    def check_whole(self, size: int, where: str | None = None) -> None:
        for entry in sorted(self.entries.values(), key=lambda entry: entry.bytes.start):
            if entry.bytes.stop > size:
                # In the hub's cache the path is a link, and deleting that would change nothing.
                raise StartupError(
                    f"{where or self.path.resolve()} is truncated: it has {size} bytes, and "
                    f"{entry.name} ends at {entry.bytes.stop}. Delete it and download it again."
                )


@dataclass(frozen=True, slots=True)
class Listing:
    files: list[GgufFile]
    hub_id: str | None = None  # then the files' folder is a snapshot, named for its commit

    @classmethod
    def behind(cls, folder: Path) -> "Listing | None":
        return read_listing(folder / LISTING, cls)

    def weight_files(self) -> list[GgufFile]:
        """Downloaded if need be, and checked to be still as they were listed."""
        for file in self.files:
            if self.hub_id and not file.path.is_file():
                from splitserve.common.checkpoint import hub

                hub.download_file(self.hub_id, Path(file.folder).name, file.name)
            if not file.path.is_file():
                raise StartupError(f"{file.path} is missing. Put it back, or start again.")
            status = file.path.stat()
            if file.modified not in (None, status.st_mtime_ns):
                raise StartupError(f"{file.path} has changed since it was listed. Start again.")
            file.check_whole(status.st_size)
        return self.files
