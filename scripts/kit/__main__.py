"""Runs a stage of checks, and appends a line for each to OUT/results.jsonl."""

import argparse
import json
import math
import os
import signal
import sys
from pathlib import Path

from kit.results import Results
from kit.runner import Runner
from kit.stages import STAGE_SECONDS, STAGES

_KIT = Path(__file__).resolve().parents[1]
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "PYTHONFAULTHANDLER": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the host's plug-ins are slow, and none of ours
}


def main() -> int:
    parser = argparse.ArgumentParser("run.py", description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("--out", type=Path, required=True, help="the folder for results and logs")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses on small shapes"
    )
    parser.add_argument(
        "--only", nargs="+", metavar="CHECK", help="these checks, or groups such as kernels"
    )
    parser.add_argument(
        "--jobs", type=int, default=len(os.sched_getaffinity(0)), help="checks at once"
    )
    parser.add_argument("--time-scale", type=float, default=1, help="multiplies every deadline")
    options = parser.parse_args()
    if options.jobs < 1 or not 0 < options.time_scale < math.inf:
        parser.error("--jobs and --time-scale must be above 0")

    checks = STAGES[options.stage](options.device)
    if options.only:
        names = [name for check in checks for name in (check.group, check.name)]
        if unknown := [name for name in options.only if name not in names]:
            parser.error(f"--only: {unknown[0]} is none of {', '.join(dict.fromkeys(names))}")
        checks = [check for check in checks if {check.group, check.name} & {*options.only}]
    commit = json.loads((_KIT / "manifest.json").read_text())["commit"]
    try:
        results = Results(options.out.resolve(), options.stage, options.device, commit)
    except OSError as error:
        parser.error(f"--out: cannot write to {options.out} ({error.strerror})")

    os.environ.update(_ENVIRONMENT)
    os.chdir(_KIT)
    runner = Runner(results, options.jobs, STAGE_SECONDS, options.time_scale)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, runner.interrupt)
    return 0 if runner.run(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
