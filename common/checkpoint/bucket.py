"""A checkpoint in a bucket.

Its small files are copied to a folder, with a listing of the weights that went with them. That
folder then stands for the checkpoint, so every process of a stack gets the same version.
"""

import hashlib
import posixpath
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import msgspec

from splitserve.common.base.errors import StartupError
from splitserve.common.base.resources import cache_folder
from splitserve.common.checkpoint.cached import read_listing, save
from splitserve.common.checkpoint.header import read_header
from splitserve.common.checkpoint.stores import StoredObject, store_for

_LISTING = "splitserve-bucket.json"


@dataclass(frozen=True, slots=True)
class Bucket:
    url: str
    objects: dict[str, StoredObject]

    @classmethod
    def behind(cls, folder: Path) -> "Bucket | None":
        return read_listing(folder / _LISTING, cls)

    def weight_file(self, name: str) -> StoredObject:
        """Checked to be whole, and still the version that was listed."""
        if (stored := self.objects.get(name)) is None:
            raise StartupError(
                f"{self.url}/{name} is missing. Use a complete safetensors checkpoint."
            )
        with store_for(stored.url).open(stored) as file:
            read_header(file, stored.size, stored.url)
        return stored


def copy_small_files(url: str, names: Collection[str]) -> Path:
    """Those of them that exist. The folder is named for the versions of all the objects."""
    store, url = store_for(url), url.rstrip("/")
    objects = {
        posixpath.join(subfolder, stored.name): stored
        for subfolder in sorted({"", *map(posixpath.dirname, names)})
        for stored in store.list(f"{url}/{subfolder}".rstrip("/"))
        if stored.name
    }
    listing = msgspec.json.encode(Bucket(url, objects), order="sorted")
    folder = cache_folder() / "buckets" / hashlib.sha256(listing).hexdigest()[:32]
    for name in objects.keys() & names:
        if not (folder / name).is_file():
            with store.open(objects[name]) as file:
                content = file.read(objects[name].size)
            save(folder / name, content)
    save(folder / _LISTING, listing)
    return folder
