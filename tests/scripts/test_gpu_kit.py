"""The kit's runner on made-up checks, its shards of made-up tests, and a kit that is packed."""

import fnmatch
import importlib
import json
import os
import re
import signal
import subprocess
import sys
import tarfile

import psutil
import pytest
import torch
import transformers

from splitserve.common.models.linear import FOR_EMBEDDINGS
from splitserve.common.models.matrices import FOR_SENSITIVE
from splitserve.kernels.quantised import BITS
from splitserve.kernels.quantisers import QUANTISERS
from tests.support.programs import REPOSITORY, require_program

SCRIPTS = REPOSITORY / "scripts"
REPORT = "from kit.results import report; "
LEAVES_A_STOPPED_SESSION = REPORT + (
    "import os, signal, subprocess, time; "
    "child = subprocess.Popen(['sleep', '600'], start_new_session=True); "
    "child.send_signal(signal.SIGSTOP); report('pid', child.pid); "
)
FAULTY_TESTS = """
import os, pytest

@pytest.fixture
def device(): pass

def test_before(device): pass
def test_wrong(device): assert 1 == 2
def test_abort(device): os.abort()
def test_after(device): pass
def test_on_no_device(): assert False
"""


@pytest.fixture
def kit(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.setenv("PYTHONPATH", f"{SCRIPTS}{os.pathsep}{REPOSITORY}")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    for module in ("stages", "checks.models"):
        importlib.import_module(f"kit.{module}")
    return sys.modules["kit"]


@pytest.fixture
def check(kit):
    def make(name, code="pass", seconds=120, **options):
        return kit.runner.Check(name, ("-c", code), seconds, **options)

    return make


@pytest.fixture
def run(kit, tmp_path):
    """Returns whether all went well, and each check's line."""

    def stage(*checks, jobs=1, seconds=300):
        results = kit.results.Results(tmp_path, "stage", "cpu", "abc")
        runner = kit.runner.Runner(results, jobs, seconds)
        previous = signal.signal(signal.SIGUSR2, runner.interrupt)
        is_good = runner.run(list(checks))
        signal.signal(signal.SIGUSR2, previous)
        lines = kit.results.read_lines(tmp_path / "results.jsonl")
        assert sorted(line["check"] for line in lines) == sorted(check.name for check in checks)
        return is_good, {line["check"]: line for line in lines}

    return stage


def statuses(lines):
    return [line["status"] for line in lines.values()]


def figures(line):
    return {figure["name"]: figure["value"] for figure in line["figures"]}


def test_a_crash_a_hang_and_a_failure_cost_a_line_each(run, check, tmp_path):
    is_good, lines = run(
        check("crash", LEAVES_A_STOPPED_SESSION + "os.abort()"),
        check("hang", "import time; time.sleep(600)", seconds=1),
        check("failure", "raise ValueError('the reason')"),
        check("skip", "raise SystemExit(77)"),
        check("figure", REPORT + "report('share', 90, '85 or more', True)"),
    )
    assert not is_good
    assert statuses(lines) == ["crashed", "timed_out", "failed", "skipped", "passed"]
    assert not psutil.pid_exists(figures(lines["crash"])["pid"])
    assert lines["failure"]["detail"].endswith("ValueError: the reason")
    assert "===== failure: failed\nTraceback" in (tmp_path / "stage.log").read_text()
    assert lines["figure"] | {"seconds": 0} == {
        "version": 1,
        "commit": "abc",
        "stage": "stage",
        "device": "cpu",
        "check": "figure",
        "status": "passed",
        "seconds": 0,
        "figures": [{"name": "share", "value": 90, "target": "85 or more", "met": True}],
    }


def test_an_interruption_ends_every_process_and_keeps_the_figures(run, check):
    hang = LEAVES_A_STOPPED_SESSION + f"os.kill({os.getpid()}, signal.SIGUSR2); time.sleep(600)"
    _, lines = run(check("hang", hang), check("next"))
    assert (lines["hang"]["status"], lines["next"]["status"]) == ("interrupted", "not_run")
    assert not psutil.pid_exists(figures(lines["hang"])["pid"])


def test_a_stage_ends_at_its_deadline(run, check):
    is_good, lines = run(check("hang", "import time; time.sleep(600)"), check("next"), seconds=1)
    assert (is_good, statuses(lines)) == (False, ["timed_out", "not_run"])


def test_nothing_runs_after_a_required_check_has_failed(run, check):
    _, lines = run(check("first", "1 / 0", required=True), check("next"), jobs=2)
    assert statuses(lines) == ["failed", "not_run"]


def test_checks_run_side_by_side_and_a_timed_one_runs_alone(run, check, tmp_path):
    def meeting(ours, theirs):
        wait = f"while not os.path.exists('{tmp_path / theirs}'): time.sleep(0.01)"
        return check(ours, f"import os, time\nos.mkdir('{tmp_path / ours}')\n{wait}")

    count = REPORT + f"report('lines', len(open('{tmp_path}/results.jsonl').readlines()))"
    timed = check("timed", count, alone=True)
    is_good, lines = run(meeting("a", "b"), meeting("b", "a"), timed, check("last", count), jobs=4)
    assert is_good
    assert [figures(lines[name])["lines"] for name in ("timed", "last")] == [2, 3]


def test_a_test_that_kills_its_process_costs_no_other_test(kit, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "test_faulty.py").write_text(FAULTY_TESTS)
    (tmp_path / "test_broken.py").write_text("import what_the_host_lacks")
    arguments = "-m", "kit.checks.tests", "cpu", "0", "1", "."
    _, lines = run(kit.runner.Check("tests", arguments, 200))
    assert statuses(lines) == ["failed"]
    assert "No module named 'what_the_host_lacks'" in (tmp_path / "stage.log").read_text()
    assert figures(lines["tests"]) == {
        "test_faulty.py::test_wrong": "AssertionError: assert 1 == 2",
        "test_faulty.py::test_abort": "its process crashed or hung",
        "tests": {"passed": 2, "failed": 2},
    }


def test_every_test_for_a_gpu_belongs_to_one_check(kit):
    checks = [check for stage in kit.stages.STAGES.values() for check in stage("cpu")]
    selections = [check.arguments[-3:] for check in checks if "-k" in check.arguments]
    for file in REPOSITORY.glob("tests/gpu/test_*.py"):
        for test in re.findall(r"^def (test_\w+)", file.read_text(), re.MULTILINE):
            owners = [word for path, _, word in selections if file.name in path and word in test]
            assert len(owners) == 1, test


@pytest.mark.parametrize(("name", "billions"), [("8b", 8.03), ("30b-a3b", 30.53)])
def test_the_timed_models_have_their_size_and_the_weights_that_are_counted(kit, name, billions):
    config = kit.checks.models.model_config(name, "cuda")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config)
        )
    sizes = {key: value.numel() for key, value in model.named_parameters() if value.ndim > 1}
    assert round(sum(sizes.values()) / 1e9, 2) == billions
    del sizes["model.embed_tokens.weight"]
    read = sum(size * 8 // 128 if ".experts." in key else size for key, size in sizes.items())
    assert kit.checks.models.weights_per_token(config) == read


@pytest.mark.parametrize("quantize", ["fp8", "int4"])
def test_the_bytes_that_are_counted_are_those_that_the_quantisers_make(kit, quantize):
    def bytes_per_weight(name):
        matrix = QUANTISERS[name](torch.randn(1, 4096))
        return BITS[matrix.encoding] / 8 + sum(f.values.nbytes for f in matrix.factors) / 4096

    models = kit.checks.models
    config = models.model_config("8b", "cuda")
    in_head = config["hidden_size"] * config["vocab_size"]
    spared = 32 * 4096 * (1024 + 14336)  # the value and down projections
    made = (models.weights_per_token(config) - in_head - spared) * bytes_per_weight(quantize)
    made += spared * bytes_per_weight(FOR_SENSITIVE.get(quantize, quantize))
    made += in_head * bytes_per_weight(FOR_EMBEDDINGS[quantize])
    assert models.bytes_per_token(config, quantize) == pytest.approx(made, rel=0.005)


def pack(out):
    command = [sys.executable, SCRIPTS / "gpu_kit.py", "pack", "--out", out]
    return subprocess.run(command, capture_output=True, text=True)


def test_packing_leaves_a_folder_that_has_files_alone(tmp_path):
    (tmp_path / "mine").touch()
    assert "--out must be a new or empty folder" in pack(tmp_path).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
def test_a_packed_kit_fits_and_has_what_the_host_lacks(tmp_path):
    require_program("uv")
    packing = pack(tmp_path)
    assert packing.returncode == 0, packing.stderr
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 50 << 20
    assert json.loads((tmp_path / "manifest.json").read_text())["python"] == "3.12"
    assert (tmp_path / "run.py").is_file()
    assert (tmp_path / "tests/gpu/test_stack.py").is_file()
    with tarfile.open(tmp_path / "site.tar.xz") as archive:
        names = archive.getnames()
    for wanted in ("splitserve-*/METADATA", "splitserve/kernels/_native*.so", "grpc/*-312-*.so"):
        assert fnmatch.filter(names, f"./{wanted}"), wanted
    assert {"./nixl_cu13", "./llguidance", "./pytest"} <= set(names)
    assert not {"./torch", "./nixl_cu12", "./nixl_ep_cu13"} & set(names)
