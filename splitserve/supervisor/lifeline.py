"""A child's end of the socket to its supervisor.

The child says on it that it is ready, or why it cannot start. The kernel closes the other end
however the supervisor dies, SIGKILL included, and the child then exits.

A child on standby has been started before its settings are known. It imports its code, and then
reads them from the socket.
"""

import importlib
import json
import os
import socket
import sys
import threading
from dataclasses import asdict

from splitserve.common.base.addresses import Endpoints

LIFELINE_VARIABLE = "_SPLITSERVE_LIFELINE_FD"
STANDBY_VARIABLE = "_SPLITSERVE_STANDBY_MODULE"


class Lifeline:
    _socket: socket.socket | None = None
    _ready = False

    def watch(self) -> None:
        """Does nothing in a process that has no supervisor."""
        if descriptor := os.environ.pop(LIFELINE_VARIABLE, None):
            self._socket = socket.socket(fileno=int(descriptor))
            if module := os.environ.pop(STANDBY_VARIABLE, None):
                importlib.import_module(module)
                _receive_settings(self._socket)
            threading.Thread(target=_exit_on_close, args=[self._socket], daemon=True).start()

    def report_ready(self, endpoints: Endpoints) -> None:
        self._send({"endpoints": asdict(endpoints)})
        self._ready = True

    def report_error(self, message: str) -> None:
        # At start every worker fails alike, and the supervisor prints the reason once.
        if self._ready or not self._send({"error": message}):
            print(f"error: {message}", file=sys.stderr)

    def _send(self, report: dict[str, object]) -> bool:
        if self._socket is not None:
            self._socket.sendall(json.dumps(report).encode() + b"\n")
        return self._socket is not None


def _receive_settings(connection: socket.socket) -> None:
    with connection.makefile("rb") as lines:
        arguments, variables = json.loads(lines.readline() or os._exit(1))
    sys.argv += arguments
    os.environ.update(variables)


def _exit_on_close(connection: socket.socket) -> None:
    try:
        connection.recv(1)
    finally:
        os._exit(1)


lifeline = Lifeline()
