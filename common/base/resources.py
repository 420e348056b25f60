"""The cores, memory and files that this process may use, a container's limits included."""

import contextlib
import ctypes
import os
import resource
from pathlib import Path

import psutil

from splitserve.common.base.spans import Span

GIB = 1 << 30

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_OPEN_FILES = 65536

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def available_cores() -> int:
    """Physical cores: a second thread on one core adds no arithmetic, only waiting."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for group in _own_cgroups("cpu"):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota > 0:
                cores = min(cores, max(1, quota // period))
    return cores


def share_cores(cores: int, ranks: list[int]) -> list[int]:
    """Between groups of that many ranks: larger shares first, and at least one for each rank."""
    each = iter(Span(0, cores).split(sum(ranks)))
    return [sum(max(1, len(next(each))) for _ in range(count)) for count in ranks]


def free_memory() -> int:
    free: int = psutil.virtual_memory().available
    for group in _own_cgroups("memory"):
        for limit in _numbers(group, "memory.max", "memory.limit_in_bytes"):
            free = min(free, max(0, limit - _unreclaimable_bytes(group)))
    return free


def return_freed_memory() -> None:
    """glibc keeps what loading has freed, such as a parsed tokenizer's tens of megabytes."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def return_large_blocks_when_freed() -> None:
    """Or glibc keeps blocks as large as any that it has freed, in each thread's heap."""
    with contextlib.suppress(AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**21)


def raise_open_file_limit() -> None:
    """Each client takes a descriptor, and the usual soft limits are below the queue's size."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _own_cgroups(controller: str) -> list[Path]:
    """This process's group and those above it, whose limits all apply.

    A container often has its own group mounted as the root, and then only that folder exists.
    """
    paths: dict[str, Path] = {}
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), Path(path.lstrip("/")))
    if controller in paths:  # cgroup v1, with a tree for each controller
        root, own = _CGROUPS / controller, paths[controller]
    else:
        root, own = _CGROUPS, paths.get("", Path())
    return [root / group for group in (own, *own.parents)]


def _numbers(group: Path, *names: str) -> list[int]:
    """From those of the files that exist. Empty where one says `max`."""
    try:
        return [int(word) for name in names for word in _read(group / name).split()]
    except ValueError:
        return []


def _unreclaimable_bytes(group: Path) -> int:
    """The usage without the file cache, which just-read weights fill and the kernel can drop."""
    usage = dict(line.split() for line in _read(group / "memory.stat").splitlines())
    names = ("total_rss", "total_shmem") if "total_rss" in usage else ("anon", "shmem")
    return sum(int(usage.get(name, 0)) for name in names)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(home, "splitserve")
