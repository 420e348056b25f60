import asyncio
import contextlib
import errno
import socket

import httpx
import pytest
from starlette.responses import PlainTextResponse

from splitserve.common.rpc import acceptor
from splitserve.common.rpc.http_server import http_server
from tests.support.services import soon

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}  # as in the services


async def test_a_whole_burst_is_connected_before_its_first_request_is_served():
    connected = []

    async def app(scope, receive, send):
        connected.append(len(server.server_state.connections))
        await PlainTextResponse("hello")(scope, receive, send)

    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as clients:
        async with http_server(app, listener) as server:
            for _ in range(50):
                client = clients.enter_context(socket.create_connection(listener.getsockname()))
                client.sendall(b"GET / HTTP/1.1\r\nHost: here\r\n\r\n")
            await soon(lambda: len(connected) == 50)
    assert connected == [50] * 50


async def test_it_serves_again_after_running_out_of_files(monkeypatch, caplog):
    failures = [OSError(errno.EMFILE, "Too many open files")]

    class Listener(socket.socket):
        def accept(self):
            if failures:
                raise failures.pop()
            return super().accept()

    monkeypatch.setattr(acceptor, "_PAUSE_SECONDS", 0.01)
    with Listener(fileno=socket.create_server(("127.0.0.1", 0)).detach()) as listener:
        host, port = listener.getsockname()
        async with http_server(PlainTextResponse("hello"), listener), httpx.AsyncClient() as client:
            assert (await client.get(f"http://{host}:{port}", timeout=60)).text == "hello"
    assert "Too many open files" in caplog.text
    with pytest.raises(ConnectionRefusedError):
        await asyncio.open_connection(host, port)
