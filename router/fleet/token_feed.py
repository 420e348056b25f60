"""Calls a decode worker, and gets the messages of all the calls on one stream, the feed.

A gRPC read costs more than all else that the router does for a token. The feed is never held up
by a client: what one has yet to read waits in its call, and beyond `CALL_WINDOW` on the worker.
"""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import grpc

from splitserve.common.wire.feed import FEED_WINDOW
from splitserve.protos.v1.decode_pb2 import DecodeRequest, FeedRequest
from splitserve.protos.v1.decode_pb2_grpc import DecodeStub
from splitserve.router.fleet.decode_call import DecodeCall

if TYPE_CHECKING:
    from splitserve.protos.v1.decode_pb2_grpc import DecodeAsyncStub


class DecodeClient:
    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.stub = DecodeStub(channel)
        self.calls: set[DecodeCall] = set()  # that have not been closed
        self._feed: TokenFeed | None = None

    def decode(
        self, request: DecodeRequest, seconds: float | None = None, worker_id: str = "the worker"
    ) -> DecodeCall:
        if self._feed is None or not self._feed.is_open:
            self._feed = TokenFeed(self.stub)
        return DecodeCall(self, self._feed, request, seconds, worker_id)


class TokenFeed:
    """It closes once its calls' last messages have come, and a worker's drain waits for that."""

    def __init__(self, stub: "DecodeAsyncStub") -> None:
        self.is_open = True
        self.id = secrets.token_hex(12)
        self._numbers = itertools.count()
        self._calls: dict[int, DecodeCall] = {}
        self._received = 0
        self._read_bytes: dict[int, int] = {}  # for the next receipt
        self._receipt_is_due = asyncio.Event()
        self._stream = stub.Feed(self._requests())
        self._task = asyncio.create_task(self._deliver())

    def join(self, call: DecodeCall) -> int:
        self._calls[number := next(self._numbers)] = call
        return number

    def report_read(self, number: int, read_bytes: int) -> None:
        self._read_bytes[number] = read_bytes
        self._receipt_is_due.set()

    def leave(self, number: int) -> None:
        self._calls.pop(number, None)
        if not self._calls:
            self.is_open = False
            self._stream.cancel()

    async def _requests(self) -> AsyncIterator[FeedRequest]:
        yield FeedRequest(feed_id=self.id)
        while await self._receipt_is_due.wait() and self.is_open:
            self._receipt_is_due.clear()
            read_bytes, self._read_bytes = self._read_bytes, {}
            yield FeedRequest(received=self._received, read_bytes=read_bytes)

    async def _deliver(self) -> None:
        receipted = 0
        try:
            with contextlib.suppress(grpc.aio.AioRpcError):  # the calls say what went wrong
                async for batch in self._stream:
                    for number, message in zip(batch.calls, batch.messages, strict=False):
                        if call := self._calls.get(number):
                            call.put(message)
                    self._received += len(batch.calls)
                    if self._received - receipted >= FEED_WINDOW // 2:
                        receipted = self._received
                        self._receipt_is_due.set()
        finally:
            self.is_open = False
            self._receipt_is_due.set()
            for call in self._calls.values():
                call.wake()
