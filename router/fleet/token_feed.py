"""Calls a decode worker, and gets the messages of all the calls on one stream, the feed.

A gRPC read costs more than all else that the router does for a token. The feed is never held up
by a client: what one has yet to read waits in its inbox, and beyond `CALL_WINDOW` on the worker.
"""

import asyncio
import contextlib
import itertools
import secrets
from collections import deque
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, cast

import grpc

from splitserve.common.base.errors import UnavailableError
from splitserve.common.wire.feed import CALL_WINDOW, END_OF_CALL, FEED_WINDOW
from splitserve.common.wire.messages import TOKENS_PER_MESSAGE
from splitserve.protos.v1.decode_pb2 import DecodeRequest, DecodeResponse, FeedRequest
from splitserve.protos.v1.decode_pb2_grpc import DecodeStub

if TYPE_CHECKING:
    from splitserve.protos.v1.decode_pb2_grpc import DecodeAsyncStub

_READS_IN_A_TURN = 32


class DecodeClient:
    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.stub = DecodeStub(channel)
        self._feed: _TokenFeed | None = None

    def decode(self, request: DecodeRequest, seconds: float | None = None) -> "Inbox":
        if self._feed is None or not self._feed.is_open:
            self._feed = _TokenFeed(self.stub)
        request.feed_id, request.number_in_feed = self._feed.id, next(self._feed.numbers)
        return Inbox(self.stub.Decode(request, timeout=seconds), self._feed, request.number_in_feed)


class Inbox:
    """The messages of one call."""

    def __init__(
        self,
        call: "grpc.aio.UnaryStreamCall[DecodeRequest, DecodeResponse]",
        feed: "_TokenFeed",
        number: int,
    ) -> None:
        self.call = call
        self._feed = feed
        self._number = number
        self._messages = deque[bytes]()
        self._is_complete = False
        self._read_bytes = self._reported_bytes = 0
        self._reads_without_waiting = 0
        self._reader: asyncio.Future[None] | None = None
        feed.inboxes[number] = self
        call.add_done_callback(lambda _: self.wake())

    async def __aiter__(self) -> AsyncIterator[DecodeResponse]:
        while (response := await self.read()) is not None:
            yield response
        if not self._is_complete:
            raise UnavailableError("lost the worker: its stream ended early")

    async def read(self) -> DecodeResponse | None:
        """None if no more will come. A reader that lags gets larger messages."""
        messages, call = self._messages, self.call
        self._reads_without_waiting = self._reads_without_waiting + 1 if messages else 0
        if messages and not self._reads_without_waiting % _READS_IN_A_TURN:
            await asyncio.sleep(0)  # a long backlog must not hold up the other streams
        while not messages:
            # A call that has ended well may have overtaken its last messages.
            if call.done() and await call.code() != grpc.StatusCode.OK:
                return cast(None, await call.read())  # which raises
            if self._is_complete or not self._feed.is_open:
                return None
            self._reader = asyncio.Future()
            await self._reader
        self._read_bytes += len(messages[0])
        response = DecodeResponse.FromString(messages.popleft())
        while messages and _can_grow(response):
            following = DecodeResponse.FromString(messages[0])
            if following.choice != response.choice or not following.token_ids:
                break
            if following.HasField("route"):
                response.ClearField("route")
            response.MergeFrom(following)
            self._read_bytes += len(messages.popleft())
        if self._read_bytes - self._reported_bytes >= CALL_WINDOW // 2:
            self._reported_bytes = self._read_bytes
            self._feed.report_read(self._number, self._read_bytes)
        return response

    def close(self) -> None:
        """It cancels the work."""
        self.call.cancel()
        self._feed.leave(self._number)

    def put(self, message: bytes) -> None:
        if message != END_OF_CALL:
            self._messages.append(message)
        else:
            self._is_complete = True
            self._feed.leave(self._number)
        self.wake()

    def wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)


class _TokenFeed:
    """It closes once its calls' last messages have come, and a worker's drain waits for that."""

    def __init__(self, stub: "DecodeAsyncStub") -> None:
        self.is_open = True
        self.id = secrets.token_hex(12)
        self.numbers = itertools.count()
        self.inboxes: dict[int, Inbox] = {}
        self._received = 0
        self._read_bytes: dict[int, int] = {}  # for the next receipt
        self._receipt_is_due = asyncio.Event()
        self._stream = stub.Feed(self._requests())
        self._task = asyncio.create_task(self._deliver())

    def report_read(self, number: int, read_bytes: int) -> None:
        self._read_bytes[number] = read_bytes
        self._receipt_is_due.set()

    def leave(self, number: int) -> None:
        self.inboxes.pop(number, None)
        if not self.inboxes:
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
                        if inbox := self.inboxes.get(number):
                            inbox.put(message)
                    self._received += len(batch.calls)
                    if self._received - receipted >= FEED_WINDOW // 2:
                        receipted = self._received
                        self._receipt_is_due.set()
        finally:
            self.is_open = False
            self._receipt_is_due.set()
            for inbox in self.inboxes.values():
                inbox.wake()


def _can_grow(response: DecodeResponse) -> bool:
    return 0 < len(response.token_ids) < TOKENS_PER_MESSAGE and not response.finish_reason
