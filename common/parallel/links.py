"""A TCP connection between each two columns of a stage, for the gathers in every layer on a CPU.

The thread that computes also sends and receives. Gloo passes each message through two more threads,
whose wake-ups take longer than a small model's matrices.
"""

import contextlib
import hmac
import os
import secrets
import select
import socket
import time
import weakref
from collections.abc import Callable

from splitserve.common.base.addresses import listen
from splitserve.common.base.errors import RankError
from splitserve.common.parallel.mesh import Mesh

_SPIN_SECONDS = 0.002  # columns finish at about the same time, and a sleeping core wakes slowly
_KEY_BYTES = 16
_GREETING_SECONDS = 5


class Links:
    def __init__(self, mesh: Mesh) -> None:
        """Every rank of a worker calls this at once."""
        self._timeout = mesh.step_timeout
        self._sockets: dict[int, socket.socket] = {}  # by column
        weakref.finalize(self, _close, self._sockets)
        column, key = mesh.partition.column, secrets.token_bytes(_KEY_BYTES)
        with listen(mesh.host, 0, "--leader", "--leader") as listener:
            own = mesh.host, listener.getsockname()[1], key
            ranks = mesh.exchange("links", own, tuple[str, int, bytes])
            columns = ranks[mesh.rank - column :][: mesh.partition.topology.tp]
            try:
                for earlier, (host, port, _) in enumerate(columns[:column]):
                    link = socket.create_connection((host, port), mesh.join_timeout)
                    self._sockets[earlier] = link
                    link.sendall(key)
                later = {n: theirs for n, (*_, theirs) in enumerate(columns) if n > column}
                self._accept(listener, later, time.monotonic() + mesh.join_timeout)
            except OSError as error:
                raise RankError(f"rank {mesh.rank} could not join its columns: {error}") from None
        for link in self._sockets.values():
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            link.setblocking(False)

    def _accept(self, listener: socket.socket, keys: dict[int, bytes], deadline: float) -> None:
        """A column is known by the key that it left at the rendezvous."""
        while keys:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            listener.settimeout(left)
            link, said = listener.accept()[0], b""
            link.settimeout(_GREETING_SECONDS)
            with contextlib.suppress(OSError):
                said = link.recv(_KEY_BYTES, socket.MSG_WAITALL)
            if known := [n for n, key in keys.items() if hmac.compare_digest(key, said)]:
                self._sockets[known[0]] = link
                del keys[known[0]]
            else:
                link.close()

    def all_gather(self, column: int, parts: list[memoryview]) -> None:
        """Sends this column's part to the others, and fills theirs. All are runs of bytes."""
        sending = {link: parts[column] for link in self._sockets.values() if parts[column]}
        receiving = {link: parts[n] for n, link in self._sockets.items() if parts[n]}
        began = time.monotonic()
        while True:
            _advance(sending, socket.socket.send)
            _advance(receiving, socket.socket.recv_into)
            if not (sending or receiving):
                return
            if (waited := time.monotonic() - began) < _SPIN_SECONDS:
                os.sched_yield()
            elif waited < self._timeout:
                _wait(sending, receiving, self._timeout - waited)
            else:
                raise TimeoutError(f"no answer in {self._timeout:g} s")


_Pending = dict[socket.socket, memoryview]


def _advance(pending: _Pending, move: Callable[[socket.socket, memoryview], int]) -> None:
    for link, rest in list(pending.items()):
        try:
            count = move(link, rest)
        except BlockingIOError:
            continue
        if not count:
            raise ConnectionError("it closed the connection")
        if count == len(rest):
            del pending[link]
        else:
            pending[link] = rest[count:]


def _wait(sending: _Pending, receiving: _Pending, seconds: float) -> None:
    events = select.poll()
    for link in {*sending, *receiving}:
        wanted = select.POLLOUT * (link in sending) | select.POLLIN * (link in receiving)
        events.register(link, wanted)
    events.poll(1000 * seconds)


def _close(sockets: dict[int, socket.socket]) -> None:
    for link in sockets.values():
        link.close()
