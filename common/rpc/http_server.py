"""An HTTP server on the process's own event loop."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from splitserve.common.rpc.channels import SHUTDOWN_GRACE_SECONDS

# Longer than clients keep an idle connection, so they never reuse one that is being closed.
_KEEP_ALIVE_SECONDS = 120


@asynccontextmanager
async def http_server(
    app: ASGIApp, listener: socket.socket, cert: Path | None = None, key: Path | None = None
) -> AsyncIterator[uvicorn.Server]:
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
    server = _SignalFreeServer(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        while not (server.started or serving.done()):  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        yield server
    finally:
        server.should_exit = True
        await serving


class _SignalFreeServer(uvicorn.Server):
    """Signals are the process's business: it stops gRPC and HTTP together."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield
