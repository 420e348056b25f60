"""Runs a stage's checks in order, side by side where they allow it, each within its deadline."""

import subprocess
import sys
import tempfile
import time
from collections import deque
from dataclasses import dataclass, field
from os import environ
from pathlib import Path

from kit import keeper
from kit.results import GOOD, REPORT_VARIABLE, Results, Status, read_lines

SKIPPED = 77  # the exit status of a check that does not apply to this host

_KEEPER_SECONDS = 10  # a process that is stuck in the driver cannot be killed
_POLL_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    arguments: tuple[str, ...]  # of Python
    seconds: float
    alone: bool = False  # it measures time or free memory
    required: bool = False  # nothing after it can work if it fails
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def group(self) -> str:
        return self.name.partition("/")[0]


class _Running:
    def __init__(self, check: Check, deadline: float) -> None:
        self.check, self._deadline, self._started = check, deadline, time.monotonic()
        self._stopped: tuple[Status, float] | None = None  # why, and when
        self._folder = tempfile.TemporaryDirectory(prefix="kit", ignore_cleanup_errors=True)
        self._log, self._report = (Path(self._folder.name, name) for name in ("log", "report"))
        self._report.touch()
        own = {REPORT_VARIABLE: str(self._report), "TMPDIR": self._folder.name}
        with self._log.open("ab") as log:
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", keeper.__file__, sys.executable, "-P", *check.arguments],
                env=environ | check.variables | own,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def stop(self, why: Status) -> None:
        if self._stopped is None:
            self._stopped = why, time.monotonic()
            self._keeper.terminate()

    def poll(self) -> Status | None:
        code, now = self._keeper.poll(), time.monotonic()
        if self._stopped:
            why, when = self._stopped
            return why if code is not None or now > when + _KEEPER_SECONDS else None
        if code is None:
            if now > self._deadline:
                self.stop("timed_out")
            return None
        if code in (0, SKIPPED):
            return "skipped" if code else "passed"
        return "failed" if 0 < code < keeper.SIGNALLED else "crashed"

    def record(self, status: Status, results: Results) -> None:
        with self._folder:
            seconds, figures = time.monotonic() - self._started, read_lines(self._report)
            # A check that was cut short has not printed the logs of the servers that it started.
            logs = [*Path(self._folder.name).glob("*/log"), self._log]
            output = b"".join(log.read_bytes() for log in logs)
            results.add(self.check.name, status, seconds, figures, output)


class Runner:
    def __init__(self, results: Results, jobs: int, seconds: float, time_scale: float = 1) -> None:
        """`seconds` is for the whole stage."""
        self._results, self._jobs, self._scale = results, jobs, time_scale
        self._deadline = time.monotonic() + seconds * time_scale
        self._running: list[_Running] = []
        self._given_up = ""  # why
        self._interrupted = False
        self._all_good = True

    def run(self, checks: list[Check]) -> bool:
        """Every check gets one line, whatever happens. Returns whether none went wrong."""
        waiting = deque(checks)
        while waiting or self._running:
            self._collect()
            while waiting and (self._given_up or self._has_room_for(waiting[0])):
                self._start(waiting.popleft())
            time.sleep(_POLL_SECONDS)
        return self._all_good

    def interrupt(self, *_: object) -> None:
        """A signal's handler."""
        self._interrupted, self._given_up = True, "The stage was interrupted."

    def _has_room_for(self, check: Check) -> bool:
        together = [check, *(running.check for running in self._running)]
        is_shared = not any(one.alone or one.required for one in together)
        return len(together) <= (self._jobs if is_shared else 1)

    def _start(self, check: Check) -> None:
        if (now := time.monotonic()) >= self._deadline:
            self._given_up = self._given_up or "The stage ran out of time. Run it with --only."
        if self._given_up:
            self._results.add(check.name, "not_run", 0, [], self._given_up.encode())
            self._all_good = False
        else:
            deadline = min(now + check.seconds * self._scale, self._deadline)
            self._running.append(_Running(check, deadline))

    def _collect(self) -> None:
        for running in self._running[:]:
            if self._interrupted:
                running.stop("interrupted")
            if status := running.poll():
                self._running.remove(running)
                running.record(status, self._results)
                self._all_good &= status in GOOD
                if running.check.required and status not in GOOD:
                    self._given_up = f"It needs {running.check.name} to pass."
