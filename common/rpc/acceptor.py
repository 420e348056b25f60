"""Accepts every waiting connection at once.

uvloop accepts one for each turn of the loop. The last of a burst would then wait, unseen, until
all before it had been served, and a busy server would take in only a few dozen a second.
"""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from ssl import SSLContext

logger = logging.getLogger(__name__)

_MOST_AT_ONCE = 2048
_PAUSE_SECONDS = 1


class Acceptor:
    def __init__(
        self,
        listener: socket.socket,
        protocol: Callable[[], asyncio.Protocol],
        tls: SSLContext | None,
    ) -> None:
        self._listener = listener
        self._protocol = protocol
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._openings: set[asyncio.Task[None]] = set()
        self._is_closed = False
        listener.setblocking(False)
        self._listen()

    def close(self) -> None:
        """Connections that have been accepted go on."""
        if not self._is_closed:
            self._is_closed = True
            self._loop.remove_reader(self._listener)
            self._listener.close()

    def _listen(self) -> None:
        if not self._is_closed:
            self._loop.add_reader(self._listener, self._accept_all)

    def _accept_all(self) -> None:
        for _ in range(_MOST_AT_ONCE):
            try:
                connection, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:  # such as too many open files, which would spin the loop
                logger.warning("Accepting no connections for a moment: %s", error)
                self._loop.remove_reader(self._listener)
                self._loop.call_later(_PAUSE_SECONDS, self._listen)
                return
            self._openings.add(opening := self._loop.create_task(self._open(connection)))
            opening.add_done_callback(self._openings.discard)

    async def _open(self, connection: socket.socket) -> None:
        with suppress(OSError):  # the client has left, or failed its TLS handshake
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(self._protocol, connection, ssl=self._tls)
