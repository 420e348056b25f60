"""Pins the versions that are installed, in pyproject.toml and constraints.txt.

Run it with `uv run --all-extras`, on Linux and Python 3.11.
"""

import re
import tomllib
from collections.abc import Iterable
from importlib.metadata import requires, version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
_HEADER = "# The tested versions, which images install. scripts/pin_versions.py writes this file.\n"
_IMAGES_PYTHON = "3.11.2"  # Debian's. It needs backports that a later patch release does not
# Each build of torch names its own CUDA libraries, and a pin would rule the other builds out.
_CHOSEN_BY_TORCH = re.compile(r"cuda-(toolkit|bindings)|nvidia-(cu|nccl|nv).*")


def pinned_files() -> dict[Path, str]:
    """What the two files should hold."""
    text = (ROOT / "pyproject.toml").read_text()
    settings = tomllib.loads(text)
    project, excluded = settings["project"], settings["tool"]["uv"]["exclude-dependencies"]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    product = _with_dependencies([*project["dependencies"], *extras], excluded)
    tools = {Requirement(line).name for line in settings["dependency-groups"]["dev"]}
    listed = "".join(f'    "{pin}",\n' for pin in _pins(product | tools))
    return {
        ROOT / "pyproject.toml": re.sub(
            r"(?<=^constraint-dependencies = \[\n).*?(?=^\])", listed, text, flags=re.M | re.S
        ),
        ROOT / "constraints.txt": _HEADER + "".join(f"{pin}\n" for pin in _pins(product)),
    }


def _with_dependencies(lines: list[str], excluded: list[str]) -> set[str]:
    """The names of these packages, and of all that they need."""
    seen: set[tuple[str, str]] = set()  # a package, and one of its extras or ""
    pending = [(line, "") for line in lines]
    while pending:
        line, asked_with = pending.pop()
        requirement = Requirement(line)
        name, marker = canonicalize_name(requirement.name), requirement.marker
        environment = {"extra": asked_with, "python_full_version": _IMAGES_PYTHON}
        if name in excluded or (marker and not marker.evaluate(environment)):
            continue
        for extra in ("", *requirement.extras):
            if (name, extra) not in seen:
                seen.add((name, extra))
                pending += [(line, extra) for line in requires(name) or ()]
    return {name for name, _ in seen if not _CHOSEN_BY_TORCH.fullmatch(name)}


def _pins(names: Iterable[str]) -> list[str]:
    """Without a build's label, such as +cpu."""
    return [f"{name}=={version(name).partition('+')[0]}" for name in sorted(names)]


if __name__ == "__main__":
    for path, content in pinned_files().items():
        path.write_text(content)
