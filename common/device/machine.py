"""What Linux tells of this machine's ways to move bytes. Elsewhere the answers are empty."""

import contextlib
import os
import shutil
import socket
import stat
import sys
from pathlib import Path

_BYTES_RECEIVED = slice(128, 136)  # in Linux's struct tcp_info


def machine_id() -> str:
    """Containers share it, which their host names would not show."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def ipc_domain() -> str:
    """The same for processes that can read each other's memory, unlike those of two containers."""
    namespaces = (Path("/proc/self/ns", kind) for kind in ("pid", "ipc"))
    return " ".join([machine_id(), *(ns.readlink().name for ns in namespaces if ns.is_symlink())])


def pid_domain(ipc_domain: str) -> list[str]:
    """Its machine and its PID namespace, which is all that CUDA IPC needs them to share."""
    return ipc_domain.split()[:2]


def shared_memory() -> tuple[int, int]:
    """The bytes of /dev/shm, and the free ones."""
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError:
        return 0, 0
    return usage.total, usage.free


def rdma_devices() -> list[str]:
    return sorted(path.name for path in Path("/sys/class/infiniband").glob("*"))


def tcp_bytes_received() -> dict[int, int]:
    """For each of this process's sockets, by inode, whichever library opened it."""
    counts = {}
    for entry in Path("/proc/self/fd").glob("*"):
        # It may have been closed since, or be of another protocol.
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK((status := entry.stat()).st_mode):
                counts[status.st_ino] = _bytes_received(int(entry.name))
    return counts


def _bytes_received(descriptor: int) -> int:
    copy = os.dup(descriptor)
    try:
        wrapper = socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise
    with wrapper:
        info = wrapper.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.stop)
    return int.from_bytes(info[_BYTES_RECEIVED], sys.byteorder)
