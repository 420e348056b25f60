"""Installed outside the checkout, the package still has its kernels and serves."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.support.processes import assert_handed_off, up
from tests.support.programs import REPOSITORY, require_program


def run(*command, cwd, env=None):
    environment = os.environ | (env or {})
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def clone(tmp_path):
    """The working tree as a commit would have it."""
    git, clone = require_program("git"), tmp_path / "clone"
    names = run(git, "ls-files", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY)
    for name in names.splitlines():
        if os.path.lexists(REPOSITORY / name):
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, clone / name, follow_symlinks=False)
    run(git, "init", cwd=clone)
    run(git, "add", ".", cwd=clone)
    author = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "commit.gpgsign=false",
    ]
    run(git, *author, "commit", "-m", "Snapshot", cwd=clone)
    return clone


@pytest.mark.timeout(1800)
@pytest.mark.slow  # the Docker tests install the package too
@pytest.mark.parametrize(
    ("source", "compiler", "kernels"),
    [
        ("wheel", "cc", "native-"),
        ("git", "cc", "native-"),
        ("git", "no-such-compiler", "torch"),
    ],
)
def test_an_installed_package_serves(tiny, tmp_path, clone, source, compiler, kernels):
    uv, venv = require_program("uv"), tmp_path / "venv"
    requirement = f"git+{clone.as_uri()}"
    if source == "wheel":
        run(uv, "build", "--out-dir", tmp_path / "dist", cwd=clone)  # by way of the source archive
        [requirement] = (tmp_path / "dist").glob("*.whl")
    pins = tomllib.loads((clone / "pyproject.toml").read_text())["tool"]["uv"]
    (tmp_path / "pins.txt").write_text("\n".join(pins["constraint-dependencies"]))
    run(uv, "venv", "--python", sys.executable, venv, cwd=tmp_path)
    install = [uv, "pip", "install", "--python", venv, "--constraints", "pins.txt", requirement]
    run(*install, cwd=tmp_path, env={"CC": compiler})
    shutil.rmtree(clone)

    with up(tiny, "--disagg=always", command=[venv / "bin/splitserve"], cwd=tmp_path) as server:
        assert_handed_off(server.complete("the quick brown fox"))
        assert all(server.http.get(path).status_code == 200 for path in ("/", "/static/main.js"))
        assert all(worker["numerics"].startswith(kernels) for worker in server.workers())
        assert ("Using torch kernels" in server.process.output) == (kernels == "torch")
    shutil.rmtree(venv)
