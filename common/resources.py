"""The cores, memory and files that this process may use, a container's limits included."""

import contextlib
import os
import resource
from pathlib import Path

import psutil

from splitserve.common.spans import Span

_CGROUP = Path("/sys/fs/cgroup")
_OPEN_FILES = 65536


def available_cores() -> int:
    """Physical cores: a second thread on one core adds no arithmetic, only waiting."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    match _cgroup_numbers("cpu.max"):
        case [quota, period]:
            cores = min(cores, max(1, quota // period))
    return cores


def share_cores(cores: int, ranks: list[int]) -> list[int]:
    """Between groups of that many ranks: larger shares first, and at least one for each rank."""
    each = iter(Span(0, cores).split(sum(ranks)))
    return [sum(max(1, len(next(each))) for _ in range(count)) for count in ranks]


def free_memory() -> int:
    free: int = psutil.virtual_memory().available
    match _cgroup_numbers("memory.max"):
        case [limit]:
            free = min(free, max(0, limit - _cgroup_anonymous_bytes()))
    return free


def raise_open_file_limit() -> None:
    """Each client takes a descriptor, and the usual soft limits are below the queue's size."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _cgroup_numbers(name: str) -> list[int]:
    """Empty where there is no such limit."""
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []


def _cgroup_anonymous_bytes() -> int:
    """The usage without the file cache, which just-read weights fill and the kernel can drop."""
    words = (_CGROUP / "memory.stat").read_text().split()
    return int(words[words.index("anon") + 1])
