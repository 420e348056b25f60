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

_TEST_SECONDS = 240  # the first ones compile for all the others
_INTERRUPTED = 2  # pytest's status


def main(device: str, shard: str, shards: str, *selection: str) -> int:
    with tempfile.NamedTemporaryFile() as file:
        journal = Path(file.name)
        command = [
            sys.executable,
            "-P",
            "-m",
            "pytest",
            *selection,
            "-v",
            "--tb=short",
            "--no-summary",
        ]
        command += ["-o", "addopts=--import-mode=importlib", "-p", "no:cacheprovider"]
        command += ["-p", "pytest_timeout", "-p", "kit.checks.pytest_plugin"]
        command += [f"--kit-device={device}", f"--kit-shard={shard}/{shards}"]
        command += [f"--kit-journal={journal}"]
        # A signal would not interrupt a wait for the GPU. A rehearsal has the check's deadline.
        command += [f"--timeout={_TEST_SECONDS * (device == 'cuda')}", "--timeout-method=thread"]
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
