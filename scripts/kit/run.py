"""The kit's entry point. It unpacks the packages, and starts again with them on the path."""

import fcntl
import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path


def main() -> None:
    kit = Path(__file__).resolve().parent
    manifest = json.loads((kit / "manifest.json").read_text())
    if (ours := "{}.{}".format(*sys.version_info)) != manifest["python"]:
        sys.exit(f"error: the kit's packages are for Python {manifest['python']}, not {ours}.")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "splitserve-kit"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # stages may start side by side
        if not (site := cache / manifest["digest"][:16]).exists():
            _unpack(kit / "site.tar.xz", site)
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache / "triton"))
    os.environ["PYTHONPATH"] = f"{site}{os.pathsep}{kit}"
    os.execv(sys.executable, [sys.executable, "-Pu", "-m", "kit", *sys.argv[1:]])


def _unpack(file: Path, site: Path) -> None:
    """The folder appears whole, or not at all."""
    with tempfile.TemporaryDirectory(dir=site.parent) as scratch, tarfile.open(file) as archive:
        archive.extractall(partial := Path(scratch, "site"), filter="data")
        partial.rename(site)


if __name__ == "__main__":
    main()
