"""An HTTP server on the process's own event loop."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from splitserve.common.rpc.acceptor import Acceptor
from splitserve.common.rpc.channels import SHUTDOWN_GRACE_SECONDS

# Longer than clients keep an idle connection, so they never reuse one that is being closed.
_KEEP_ALIVE_SECONDS = 120


@asynccontextmanager
async def http_server(
    app: ASGIApp, listener: socket.socket, cert: Path | None = None, key: Path | None = None
) -> AsyncIterator["HttpServer"]:
    config = uvicorn.Config(
        app,
        ssl_certfile=cert,
        ssl_keyfile=key,
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_GRACE_SECONDS,
    )
    server = HttpServer(config, listener)
    serving = asyncio.create_task(server.serve([]))
    try:
        while not (server.started or serving.done()):  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        yield server
    finally:
        server.should_exit = True
        await serving


class HttpServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, listener: socket.socket) -> None:
        super().__init__(config)
        self._listener = listener

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.acceptor = Acceptor(self._listener, self._new_connection, self.config.ssl)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.acceptor.close()
        await super().shutdown(sockets)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the process's business: it stops gRPC and HTTP together."""
        yield

    def _new_connection(self) -> asyncio.Protocol:
        return HttpToolsProtocol(self.config, self.server_state, app_state={})
