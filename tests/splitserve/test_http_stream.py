"""The streaming client against servers that are not what it expects."""

import asyncio

import pytest

from splitserve.common.base.errors import RequestError
from splitserve.http_stream import OpenAiClient

pytestmark = pytest.mark.anyio

STREAMING = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
FINISH = b'data: {"choices": [{"finish_reason": "stop"}]}\n\n'


def response(status, body):
    return b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body)


@pytest.mark.parametrize(
    ("scheme", "answer", "advice"),
    [
        ("http", b"", "use https://"),
        ("http", b"\0\0\6\4\0\0\0\0\0\r\n\r\n", "HTTP port"),
        ("https", response(400, b""), "use http://"),
        ("http", response(401, b""), "--api-key"),
        ("http", response(429, b'{"error": {"message": "full"}}'), "^429: full$"),
        ("http", response(502, b"<html>"), "^502: <html>$"),
        ("http", STREAMING + b"%x\r\n%b\r\n" % (len(FINISH), FINISH), "no answer"),
    ],
    ids=["silent", "grpc", "no tls", "no key", "refused", "proxy", "cut after one of n choices"],
)
async def test_each_failure_says_what_to_do(scheme, answer, advice):
    async def serve(reader, writer):
        await (reader.readuntil(b"}") if scheme == "http" else reader.read(4096))
        writer.write(answer)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as listener:
        url = f"{scheme}://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        async with OpenAiClient(url) as client:
            with pytest.raises(RequestError, match=advice):
                [_ async for _ in client.stream("completions", {})]
