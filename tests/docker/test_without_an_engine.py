"""What can be checked of the images with no Docker engine."""

import subprocess

import pytest

from tests.support.containers import require_engine
from tests.support.programs import REPOSITORY, require_program


@pytest.mark.parametrize(
    ("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)]
)
def test_a_missing_engine_skips_and_in_ci_fails(monkeypatch, tmp_path, ci, outcome):
    require_program("docker")
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    monkeypatch.delenv("DOCKER_CONTEXT", raising=False)
    with pytest.raises(BaseException, match="no Docker engine answers") as raised:
        require_engine()
    assert raised.type is outcome


def test_the_release_workflow_passes_actionlint():
    workflows = REPOSITORY.glob(".github/workflows/*")
    subprocess.run([require_program("actionlint"), *workflows], check=True)
