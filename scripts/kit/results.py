"""What a check reports while it runs, and the line and log that a stage keeps of it."""

import json
import os
from pathlib import Path
from typing import Any, Literal

FORMAT_VERSION = 1
REPORT_VARIABLE = "GPU_KIT_REPORT"

Status = Literal["passed", "skipped", "failed", "crashed", "timed_out", "interrupted", "not_run"]
GOOD: set[Status] = {"passed", "skipped"}

_LOG_BYTES = 256 << 10  # of each check
_ERROR_CHARACTERS = 1500


def report(name: str, value: object, target: str = "", met: bool | None = None) -> None:
    """For a check's process. A figure is kept even if the check then crashes."""
    figure = {"name": name, "value": value} | ({"target": target, "met": met} if target else {})
    with Path(os.environ[REPORT_VARIABLE]).open("a") as file:
        file.write(json.dumps(figure) + "\n")


def read_lines(path: Path) -> list[Any]:
    """Without a last one that its writer did not live to finish."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


class Results:
    """One file of lines and a log for each stage, as a host may return only a few files."""

    def __init__(self, out: Path, stage: str, device: str, commit: str) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self._lines, self._log = out / "results.jsonl", out / f"{stage}.log"
        self._lines.touch()
        self._run = {"version": FORMAT_VERSION, "commit": commit, "stage": stage, "device": device}

    def add(
        self, check: str, status: Status, seconds: float, figures: list[Any], output: bytes
    ) -> None:
        line: dict[str, Any] = {"check": check, "status": status, "seconds": round(seconds, 1)}
        line["figures"] = figures
        text = _shortened(output).decode(errors="replace")
        if status != "passed":
            line["detail"] = text.strip()[-_ERROR_CHARACTERS:]
        with self._lines.open("a") as lines, self._log.open("a") as log:
            lines.write(json.dumps(self._run | line) + "\n")
            log.write(f"===== {check}: {status}\n{text}\n")
        print(f"{check}: {status} in {seconds:.0f} s", *map(_describe, figures), sep="\n")
        if status != "passed":
            last_words = line["detail"].rpartition("\n")[2]
            print(f"    {last_words:.300}")


def _shortened(output: bytes) -> bytes:
    """The first fault is near the start, and the last words are at the end."""
    if len(output) <= _LOG_BYTES:
        return output
    return output[: _LOG_BYTES // 2] + b"\n[...]\n" + output[-_LOG_BYTES // 2 :]


def _describe(figure: dict[str, Any]) -> str:
    text = f"    {figure['name']}: {figure['value']!s:.200}"
    if "target" not in figure:
        return text
    verdict = {True: "met", False: "MISSED", None: "not judged"}[figure["met"]]
    return f"{text} (target {figure['target']}: {verdict})"
