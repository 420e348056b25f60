"""One stream that brings the messages of many calls to one decode worker.

A gRPC read costs more than all else that the router does for a token. The feed is never held up
by a client: what one has yet to read waits in its inbox, which is no larger than its reply.
"""

import asyncio
import contextlib
import itertools
import secrets
from collections import deque
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import grpc

from splitserve.common.wire.messages import FEED_WINDOW, TOKENS_PER_MESSAGE
from splitserve.protos.v1.decode_pb2 import DecodeRequest, DecodeResponse, FeedRequest

if TYPE_CHECKING:
    from splitserve.protos.v1.decode_pb2_grpc import DecodeAsyncStub

_END = b""
_READS_IN_A_TURN = 32


def can_be_fed(request: DecodeRequest) -> bool:
    """Logprobs are too bulky to keep for a client that lags, so gRPC holds those back."""
    sampling = request.sampling
    return not (sampling.HasField("logprobs") or sampling.HasField("prompt_logprobs"))


class Inbox:
    def __init__(self, call: "grpc.aio.UnaryStreamCall[DecodeRequest, DecodeResponse]") -> None:
        self.call = call
        self._messages = deque[bytes]()
        self._has_ended = False
        self._reads_without_waiting = 0
        self._reader: asyncio.Future[None] | None = None
        call.add_done_callback(lambda _: self._wake())

    async def read(self) -> DecodeResponse | object:
        """As the call's own `read` would be. A reader that lags gets larger messages."""
        messages, call = self._messages, self.call
        self._reads_without_waiting = self._reads_without_waiting + 1 if messages else 0
        if messages and not self._reads_without_waiting % _READS_IN_A_TURN:
            await asyncio.sleep(0)  # a long backlog must not hold up the other streams
        while not messages:
            # A call that has ended well may have overtaken its last messages.
            if call.done() and await call.code() != grpc.StatusCode.OK:
                return await call.read()  # which raises
            if self._has_ended:
                return None
            self._reader = asyncio.Future()
            await self._reader
        response = DecodeResponse.FromString(messages.popleft())
        while messages and _can_grow(response):
            following = DecodeResponse.FromString(messages[0])
            if following.choice != response.choice or not following.token_ids:
                break
            if following.HasField("route"):
                response.ClearField("route")
            response.MergeFrom(following)
            messages.popleft()
        return response

    def put(self, message: bytes) -> None:
        if message != _END:
            self._messages.append(message)
        else:
            self._has_ended = True
        self._wake()

    def _wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)


class TokenFeed:
    """It closes once its calls' last messages have come, and a worker's drain waits for that."""

    def __init__(self, stub: "DecodeAsyncStub") -> None:
        self.is_open = True
        self._stub = stub
        self._id = secrets.token_hex(12)
        self._numbers = itertools.count()
        self._inboxes: dict[int, Inbox] = {}
        self._received = 0
        self._receipt_is_due = asyncio.Event()
        self._stream = stub.Feed(self._requests())
        self._task = asyncio.create_task(self._deliver())

    def call(self, request: DecodeRequest, seconds: float | None) -> Inbox:
        request.feed_id, request.number_in_feed = self._id, next(self._numbers)
        inbox = Inbox(self._stub.Decode(request, timeout=seconds))
        self._inboxes[request.number_in_feed] = inbox
        return inbox

    def leave(self, number: int) -> None:
        if inbox := self._inboxes.pop(number, None):
            inbox.put(_END)
        if not self._inboxes:
            self.is_open = False
            self._stream.cancel()

    async def _requests(self) -> AsyncIterator[FeedRequest]:
        yield FeedRequest(feed_id=self._id)
        while await self._receipt_is_due.wait() and self.is_open:
            self._receipt_is_due.clear()
            yield FeedRequest(received=self._received)

    async def _deliver(self) -> None:
        receipted = 0
        try:
            with contextlib.suppress(grpc.aio.AioRpcError):  # the calls say what went wrong
                async for batch in self._stream:
                    for number, message in zip(batch.calls, batch.messages, strict=False):
                        if message == _END:
                            self.leave(number)
                        elif inbox := self._inboxes.get(number):
                            inbox.put(message)
                    self._received += len(batch.calls)
                    if self._received - receipted >= FEED_WINDOW // 2:
                        receipted = self._received
                        self._receipt_is_due.set()
        finally:
            self.is_open = False
            self._receipt_is_due.set()
            for inbox in self._inboxes.values():
                inbox.put(_END)


def _can_grow(response: DecodeResponse) -> bool:
    return 0 < len(response.token_ids) < TOKENS_PER_MESSAGE and not response.finish_reason
