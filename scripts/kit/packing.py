"""Gathers the project, its tests, and the packages that the host lacks."""

import hashlib
import json
import platform
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

MIB = 1 << 20
MOST_BYTES = 50 * MIB  # so that it fits into an upload of 64 MiB, with a checkout beside it

_ROOT = Path(__file__).resolve().parents[2]
_PYTHON = "3.12"
_PLATFORM = "x86_64-manylinux_2_31"  # the oldest that llguidance has a wheel for
# What torch and transformers bring to the host. The kit's other packages shadow the host's own.
_ON_THE_HOST = ["torch", "numpy", "huggingface-hub", "jinja2", "safetensors", "tokenizers", "tqdm"]
_OTHER_CUDA = ["nixl-cu12"]
_FOR_CHECKS = ["httpx", "hypothesis", "nvidia-ml-py", "pytest", "pytest-timeout"]
# NIXL's kernels for experts are most of its wheel. Scripts name the packing machine's Python.
_UNUSED = ["nixl_ep*", "bin"]
_TESTS = ["conftest.py", "gpu", "kernels", "support"]
_CACHES = shutil.ignore_patterns("__pycache__")


class PackingError(Exception):
    pass


def pack(out: Path) -> int:
    """Returns the kit's size in bytes."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise PackingError("the kit's C kernels are built here, so pack it on x86-64 Linux.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise PackingError(f"--out must be a new or empty folder, and {out} is not.")
    with tempfile.TemporaryDirectory() as scratch:
        site = _install(Path(scratch))
        out.mkdir(parents=True, exist_ok=True)
        with tarfile.open(out / "site.tar.xz", "w:xz") as archive:
            archive.add(site, ".")
    _copy_checks(out)
    manifest = {
        "commit": _run("git", "describe", "--always", "--dirty").strip(),
        "python": _PYTHON,
        "digest": hashlib.sha256((out / "site.tar.xz").read_bytes()).hexdigest(),
    }
    (out / "manifest.json").write_text(json.dumps(manifest))
    size = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    if size > MOST_BYTES:
        raise PackingError(f"{out} has {size / MIB:.1f} MiB, of {MOST_BYTES // MIB} at most.")
    return size


def _install(scratch: Path) -> Path:
    """At the versions that pyproject.toml pins, which uv reads from the working folder."""
    _run("uv", "build", "--quiet", "--out-dir", scratch)
    [wheel], site, excluded = scratch.glob("*.whl"), scratch / "site", scratch / "excluded.txt"
    excluded.write_text("\n".join(_ON_THE_HOST + _OTHER_CUDA))
    host = "--python-version", _PYTHON, "--python-platform", _PLATFORM, "--only-binary", ":all:"
    where = "--target", site, "--link-mode", "copy"
    _run("uv", "pip", "install", *host, *where, "--excludes", excluded, wheel, *_FOR_CHECKS)
    if not any(site.glob("splitserve/kernels/_native*.so")):
        raise PackingError("the C kernels were not built. Install gcc or clang.")
    for pattern in _UNUSED:
        for folder in site.glob(pattern):
            shutil.rmtree(folder)
    return site


def _copy_checks(out: Path) -> None:
    shutil.copytree(Path(__file__).parent, out / "kit", ignore=_CACHES)
    (out / "kit/run.py").rename(out / "run.py")
    (out / "tests").mkdir()
    (out / "tests/__init__.py").touch()  # or any stray `tests` package on the host would win
    for name in _TESTS:
        source, target = _ROOT / "tests" / name, out / "tests" / name
        if source.is_dir():
            shutil.copytree(source, target, ignore=_CACHES)
        else:
            shutil.copy(source, target)
    shutil.copy(_ROOT / "pyproject.toml", out)  # for pytest's markers


def _run(*command: str | Path) -> str:
    if not shutil.which(command[0]):
        raise PackingError(f"{command[0]} is not on the path.")
    run = subprocess.run(command, cwd=_ROOT, capture_output=True, text=True)
    if run.returncode:
        raise PackingError(f"{command[0]} {command[1]} failed:\n{run.stderr[-2000:]}")
    return run.stdout
