"""Runs a shard of the project's tests, so that one fault costs one test.

A kernel that faults leaves its process unable to use the GPU, and a compiler may abort. Then
pytest is started again on the tests that have not begun.
"""

import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from kit.results import read_lines, report
from kit.runner import SKIPPED

_TEST_SECONDS = {"cuda": 180, "cpu": 0}  # a rehearsal has only the check's deadline, which scales
_PYTEST_OPTIONS = [
    *("-o", "addopts=--import-mode=importlib", "-p", "no:cacheprovider"),
    *("-p", "kit.checks.pytest_plugin", "-p", "pytest_timeout"),
    *("-v", "--tb=short", "--no-summary", "--continue-on-collection-errors"),
    "--timeout-method=thread",  # a signal would not interrupt a wait for the GPU
]
_INTERRUPTED = 2  # pytest's status


def main(device: str, shard: str, shards: str, *selection: str) -> int:
    with tempfile.NamedTemporaryFile() as file:
        journal = Path(file.name)
        command = [sys.executable, "-P", "-m", "pytest", *selection, *_PYTEST_OPTIONS]
        command += [f"--kit-device={device}", f"--kit-shard={shard}/{shards}"]
        command += [f"--kit-journal={journal}", f"--timeout={_TEST_SECONDS[device]}"]
        outcomes: dict[str, str] = {}
        while True:
            status, before = subprocess.run(command).returncode, len(outcomes)
            outcomes = dict(read_lines(journal))
            lost = [test for test, outcome in list(outcomes.items())[before:] if outcome == "began"]
            for test in lost:
                report(test, "its process crashed or hung")
            if len(outcomes) == before or not (lost or status == _INTERRUPTED):
                break
    counts = Counter("failed" if outcome == "began" else outcome for outcome in outcomes.values())
    report("tests", dict(counts))
    if status or counts["failed"]:
        return 1
    return 0 if counts["passed"] else SKIPPED


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
