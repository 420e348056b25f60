"""What can be checked of the images with no Docker engine."""

import importlib.util
import re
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


def test_every_module_that_the_dockerfile_compiles_exists():
    """Only the slow tests build the worker's stage."""
    imports = re.findall(r'-c "import ([^"]*)"', (REPOSITORY / "Dockerfile").read_text())
    router, worker = (re.findall(r"[\w.]+", modules) for modules in imports)
    assert set(router) < set(worker)
    assert [module for module in worker if not importlib.util.find_spec(module)] == []


def test_the_workflows_pass_actionlint():
    workflows = list(REPOSITORY.glob(".github/workflows/*"))
    assert workflows
    subprocess.run([require_program("actionlint"), *workflows], check=True)
