"""`splitserve bench host`: what a decode step costs the host, which a GPU must not wait for."""

import json
import os
import subprocess
import sys
from pathlib import Path

from splitserve.bench.settings import HostSettings
from splitserve.common.base.errors import FatalError, StartupError
from splitserve.figures import spread, table

_BATCHES = [(128, 1000), (512, 700), (512, 8000)]  # requests, and the tokens of each
_PARTS = {"step": "Schedule, inputs and commit", "with_sampling": "With the sampler's part"}
_PROGRAM = "splitserve.bench.host_steps"
_SECONDS_PER_RUN = 1200


def measure_host_time(settings: HostSettings) -> None:
    other = settings.against
    if other and not (other / f"{_PROGRAM.replace('.', '/')}.py").is_file():
        raise StartupError(f"--against {other} is not a checkout that has this benchmark.")
    rows = []
    for requests, tokens in _BATCHES:
        arguments, ours, theirs = [requests, tokens, settings.steps], [], []
        for _ in range(settings.rounds):
            ours.append(_run(None, arguments))
            theirs += [_run(other, arguments)] if other else []
        for part, name in _PARTS.items():
            cells = [
                spread([1000 * run[part] for run in runs], ".2f") for runs in (ours, theirs) if runs
            ]
            if other:
                ratios = [a[part] / b[part] for a, b in zip(ours, theirs, strict=True)]
                cells.append(spread(ratios, ".2f"))
            rows.append([f"{requests} of {tokens} tokens", name, *cells])
    print(f"\nMilliseconds of CPU for a step: median (range) of {settings.rounds} rounds.\n")
    print(table(["Requests", "Part", "ms", *(["The other's", "Ratio"] if other else [])], rows))


def _run(checkout: Path | None, arguments: list[int]) -> dict[str, float]:
    run = subprocess.run(
        [sys.executable, "-P", "-m", _PROGRAM, *map(str, arguments)],
        env=os.environ | ({"PYTHONPATH": str(checkout)} if checkout else {}),
        capture_output=True,
        text=True,
        timeout=_SECONDS_PER_RUN,
    )
    if run.returncode:
        raise FatalError(f"timing {checkout or 'this checkout'} failed:\n{run.stderr[-2000:]}")
    seconds: dict[str, float] = json.loads(run.stdout)
    return seconds
