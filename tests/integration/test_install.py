"""Installed outside the checkout, the package still has its kernels and serves."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import version

import pytest

from tests.support.processes import assert_handed_off, up
from tests.support.programs import REPOSITORY, require_program

pytestmark = pytest.mark.timeout(1800)  # with an empty cache, torch is a long download

PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
USERS_ENVIRONMENT = dict(os.environ)  # before the tests move the caches


def run(*command, cwd, env=None):
    environment = os.environ | (env or {})
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module", autouse=True)
def uv():
    """With the user's cache, which already has most of the packages."""
    uv = require_program("uv")
    cache = subprocess.check_output([uv, "cache", "dir"], env=USERS_ENVIRONMENT, text=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UV_CACHE_DIR", cache.strip())
        patch.delenv("PYTHONPATH", raising=False)
        yield uv


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree as a commit would have it."""
    git, clone = require_program("git"), tmp_path_factory.mktemp("clone")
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


@pytest.fixture(scope="module")
def wheel(uv, clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(uv, "build", "--out-dir", folder, cwd=clone)  # by way of the source archive
    [wheel] = folder.glob("*.whl")
    return wheel


@pytest.fixture
def install(uv, tmp_path):
    """Into a new environment, far from the pins and overrides of the checkout."""
    venv = tmp_path / "venv"

    def install(*arguments, env=None):
        run(uv, "venv", "--python", sys.executable, venv, cwd=tmp_path)
        run(uv, "pip", "install", "--python", venv, *arguments, cwd=tmp_path, env=env)
        return venv

    yield install
    shutil.rmtree(venv, ignore_errors=True)


def assert_serves(venv, model, kernels="native-"):
    with up(model, "--disagg=always", command=[venv / "bin/splitserve"], cwd=venv) as server:

        def chat(**options):
            body = {"messages": [{"role": "user", "content": "the quick brown fox"}]}
            response = server.http.post("/v1/chat/completions", json=body | options)
            assert response.status_code == 200, response.text
            return response.json()

        reply = chat(max_tokens=4, ignore_eos=True)
        assert_handed_off(reply)
        assert reply["usage"]["completion_tokens"] == 4
        form = {"name": "animal", "schema": {"enum": ["a lazy dog", "a brown fox"]}}
        reply = chat(response_format={"type": "json_schema", "json_schema": form})
        assert json.loads(reply["choices"][0]["message"]["content"]) in form["schema"]["enum"]

        for path in ("/", "/static/main.js", "/metrics", "/openapi.json"):
            assert server.http.get(path).status_code == 200, path
        assert all(worker["numerics"].startswith(kernels) for worker in server.workers())
        assert ("Using torch kernels" in server.process.output) == (kernels == "torch")


def test_the_wheel_serves_on_the_newest_versions_and_no_development_package(install, wheel, tiny):
    venv = install(wheel)
    assert not list(venv.glob("lib/*/site-packages/transformers"))
    assert_serves(venv, tiny)


@pytest.mark.slow
def test_the_wheel_serves_on_the_lowest_versions(install, wheel, tiny):
    # Only what the command names is direct.
    venv = install("--resolution=lowest-direct", wheel, *PROJECT["dependencies"])
    assert list(venv.glob("lib/*/site-packages/torch-2.11.*"))
    assert_serves(venv, tiny)


@pytest.mark.slow
@pytest.mark.parametrize(("compiler", "kernels"), [("cc", "native-"), ("no-such-cc", "torch")])
def test_an_install_from_git_serves(install, clone, tiny, tmp_path, compiler, kernels):
    # A URL of its own, or uv would use the wheel that it built with the other compiler.
    url = shutil.copytree(clone, tmp_path / "clone", symlinks=True).as_uri()
    venv = install(f"git+{url}", env={"CC": compiler})
    assert_serves(venv, tiny, kernels)


@pytest.mark.parametrize(
    ("extras", "beside"),
    [
        ("", f"transformers=={version('transformers')}"),
        ("", "transformers==5.0.0 torch==2.11.0"),
        (f"[{','.join(PROJECT['optional-dependencies'])}]", ""),
    ],
)
def test_it_resolves_from_wheels_on_python_3_12(uv, wheel, tmp_path, extras, beside):
    (tmp_path / "wanted.txt").write_text("\n".join([f"{wheel}{extras}", *beside.split()]))
    command = [uv, "pip", "compile", "--python", sys.executable, "--python-version=3.12"]
    command += ["--no-header", "--no-annotate", "wanted.txt"]
    resolved = run(*command, "--only-binary=:all:", cwd=tmp_path).split()
    assert run(*command, cwd=tmp_path).split() == resolved, "a plain install would build a package"
    assert set(beside.split()) <= set(resolved)
    assert any(pin.startswith("ai-dynamo==") for pin in resolved) == ("dynamo" in extras)
