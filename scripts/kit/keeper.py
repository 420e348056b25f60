"""Runs one check, and leaves none of its processes behind to hold a GPU's memory.

A stack's workers start sessions of their own, so killing the check's process group would miss
them. This process adopts every orphan below it, and exits only when all are gone.
"""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
import time

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_STACK_DUMP_SECONDS = 1
SIGNALLED = 128  # plus the signal, as a shell reports it


def keep(command: list[str]) -> int:
    """SIGTERM ends the check early."""
    stopping: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stopping.append(number))
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a GPU process's core takes minutes to write
    check = subprocess.Popen(command)
    while not stopping and check.poll() is None:
        time.sleep(0.05)
    if stopping:
        _signal_all(signal.SIGABRT)  # with PYTHONFAULTHANDLER, each prints where it was
        time.sleep(_STACK_DUMP_SECONDS)
    status = check.poll()
    with contextlib.suppress(ChildProcessError):
        while True:
            _signal_all(signal.SIGKILL)
            os.wait()
    if status is None:
        return SIGNALLED + signal.SIGKILL
    return SIGNALLED - status if status < 0 else status


def _signal_all(number: int) -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


if __name__ == "__main__":
    sys.exit(keep(sys.argv[1:]))
