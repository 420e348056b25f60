"""What the package asks for, and the versions that are pinned for it."""

import runpy
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from splitserve.common.base.extras import EXTRAS
from tests.support.programs import REPOSITORY, require_extra


def test_every_dependency_has_a_lower_and_an_upper_bound():
    settings = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    lines = settings["build-system"]["requires"] + settings["project"]["dependencies"]
    for extra in settings["project"]["optional-dependencies"].values():
        lines += extra
    for line in lines:
        operators = {bound.operator for bound in Requirement(line).specifier}
        assert operators & {">=", ">"}, line
        assert "<" in operators, line


@pytest.mark.skipif(
    (sys.platform, sys.version_info[:2]) != ("linux", (3, 11)), reason="not the images' Python"
)
def test_the_pinned_versions_are_those_that_the_tests_run_on():
    for extra in EXTRAS:
        require_extra(extra)
    files = runpy.run_path(REPOSITORY / "scripts/pin_versions.py")["pinned_files"]()
    for path, content in files.items():
        assert path.read_text() == content, "run `uv run --all-extras scripts/pin_versions.py`"
    # One that the package asks for itself, and one that only pydantic does.
    assert all(
        f"\n{n}==" in files[REPOSITORY / "constraints.txt"] for n in ("torch", "annotated-types")
    )
